"""Converts any value to text of bounded length, such that different values stay different."""

import hashlib
import json
import re
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

_DIGEST_BYTES = 16
_ENDS_IN_DIGEST = re.compile(rf"~#[0-9a-f]{{{2 * _DIGEST_BYTES}}}\Z")
_DIGEST_CHARS = 2 + 2 * _DIGEST_BYTES


def exact_text(value: object) -> str | None:
    """Convert text or a number to text, with no surrounding whitespace. Other types give None."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape").strip()
    if isinstance(value, str):
        return str.strip(value)
    if isinstance(value, UUID | Decimal):
        return str(value)
    if isinstance(value, bool):
        return None
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        return str(Decimal(int(value)))
    # A larger float has lost digits, so two accounts could share it.
    if isinstance(value, float | np.floating) and abs(float(value)) < 2**53:
        return str(float(value)).removesuffix(".0")
    return None


def bounded(text: str, limit: int) -> str:
    """Limit text to `limit` characters of valid Unicode, keeping different values different.

    Text that is too long or invalid becomes its start plus a digest of the whole. So does text that
    already ends in such a digest, which could otherwise pose as another value.
    """
    whole = text.encode(errors="surrogatepass")
    start = text[: limit + 1].encode(errors="backslashreplace").decode()
    if len(text) <= limit and start == text and not _ENDS_IN_DIGEST.search(text):
        return text
    return start[: limit - _DIGEST_CHARS] + _digest(whole, b"text")


def stand_in(value: object) -> str:
    """Make a placeholder name for a value that is not text. It never collides with real text."""
    try:
        # Two producers may write the same object with its keys in another order.
        whole = json.dumps(value, sort_keys=True, default=repr)
    except (TypeError, ValueError, RecursionError):
        try:
            whole = ascii(value)
        except (ValueError, RecursionError):
            whole = ""
    return "unreadable" + _digest(whole.encode(), b"other")


def as_text(value: Any) -> str:
    """Convert a value to the text that a filter compares and a hint quotes."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict | list):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _digest(whole: bytes, kind: bytes) -> str:
    return "~#" + hashlib.blake2b(whole, digest_size=_DIGEST_BYTES, person=kind).hexdigest()
