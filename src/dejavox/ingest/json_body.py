"""Parses a record's JSON, tolerating the deviations of the programs that write it."""

import codecs
import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import orjson

from dejavox import limits
from dejavox.errors import Rejected

_ONE_TO_A_LINE = "; a file must hold one whole record to a line, as `jq -c` writes them"
_REGISTRY_PREFIX = re.compile(rb"(\0.{4}|\x01.{16})(?=\s*\{)", re.DOTALL)
_CUT_ESCAPE = re.compile(rb"\\+(u[0-9a-fA-F]{0,3})?\Z")
_KEPT_AT_EACH_END = 2**20
_KEPT_LEVELS = 64


def parse(data: bytes, *, exact: bool = False) -> dict[str, Any]:
    """Parse a record as a JSON object, or raise `Rejected`.

    `exact` is slower, and keeps every digit of an integer over 64 bits.
    """
    body = _value(data, exact)
    if isinstance(body, str) and body.lstrip().startswith("{"):
        raise Rejected("record is JSON encoded twice: a string that holds the object's text")
    if not isinstance(body, dict):
        raise Rejected("record is not a JSON object" + _ONE_TO_A_LINE * isinstance(body, list))
    return body


def salvage(data: bytes) -> dict[str, Any] | None:
    """Recover the fields of an oversized or doubly encoded record, or return None.

    This lets a rejected record still be attributed to an account.
    """
    if len(data) > limits.MAX_RECORD_BYTES:
        # With no quotation mark in it, the middle is part of one string: the audio, as a rule.
        if data.find(b'"', _KEPT_AT_EACH_END, -_KEPT_AT_EACH_END) >= 0:
            return None
        data = spliced(data[:_KEPT_AT_EACH_END], data[-_KEPT_AT_EACH_END:])
    with suppress(Rejected):
        body = _value(data, exact=True)
        if isinstance(body, str):
            body = _value(body.encode(errors="replace"), exact=True)
        return body if isinstance(body, dict) else None
    return None


def spliced(head: bytes, tail: bytes) -> bytes:
    """Join two parts of one JSON string, dropping any partial escape at the end of `head`."""
    return head[:-16] + _CUT_ESCAPE.sub(b"", head[-16:]) + tail


def _value(data: bytes, exact: bool) -> Any:
    if prefix := _REGISTRY_PREFIX.match(data):
        data = data[prefix.end() :]
    data = data.removeprefix(codecs.BOM_UTF8)
    if not exact:
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(data)
    try:
        return _lenient(data)
    except json.JSONDecodeError as error:
        hint = _ONE_TO_A_LINE if data in (b"[", b"{") else ""
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos}"
        raise Rejected(f"record is not valid JSON ({cause}){hint}") from None
    except RecursionError:
        with suppress(json.JSONDecodeError, RecursionError):
            return _lenient(_without_deep_levels(data))
        raise Rejected("record is not valid JSON, and nests too deeply to say where") from None


def _lenient(data: bytes) -> Any:
    """Parse with Python's own parser, which accepts NaN, Infinity, controls and invalid UTF-8."""
    text = data.decode(errors="surrogateescape")
    return json.loads(text, strict=False, parse_int=_integer)


def _integer(digits: str) -> int | Decimal:
    """Parse an integer, as a `Decimal` if it is long: `int` refuses thousands of digits."""
    return int(digits) if len(digits) < 100 else Decimal(digits)


def _without_deep_levels(data: bytes) -> bytes:
    """Empty the arrays and objects nested deeper than `_KEPT_LEVELS`, where no query field is."""
    plain = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    outside_strings = ~np.logical_xor.accumulate(plain == ord('"'))
    opens = np.isin(plain, list(b"[{")) & outside_strings
    closes = np.isin(plain, list(b"]}")) & outside_strings
    depth = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32) - opens
    return np.frombuffer(data, np.uint8)[depth <= _KEPT_LEVELS].tobytes()
