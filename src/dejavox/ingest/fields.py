"""A query's fields: reading loose values into a `Query`, and holding it to the limits."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import pybase64

from dejavox import limits
from dejavox.errors import Rejected
from dejavox.ingest.times import parse_time
from dejavox_schemas.public import Query

FIELDS = Query.__struct_fields__
NO_AUDIO = "record has no audio field, or it is empty"

_TEXT = ("id", "tenant", "speaker", "source", "call", "encoding")
_DECISIONS = {"yes": True, "y": True, "accept": True, "accepted": True}
_DECISIONS |= {"no": False, "n": False, "reject": False, "rejected": False}
_UNKNOWN = {"", "n/a", "na", "nan", "none", "null"}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def to_query(values: Mapping[str, Any]) -> Query:
    """`values` has some of `FIELDS`. An empty value is the same as none."""
    fields = {name: value for name, value in values.items() if value is not None and value != ""}
    if "audio" not in fields:
        raise Rejected(NO_AUDIO)
    if isinstance(fields["audio"], str):
        fields["audio"] = from_base64(fields["audio"])
    for name in _TEXT:
        if name in fields:
            fields[name] = _as_text(name, fields[name])
    for name in ("time", "score", "accepted"):
        if isinstance(value := fields.get(name), str) and value.strip().lower() in _UNKNOWN:
            del fields[name]
    if isinstance(fields.get("time"), str):
        fields["time"] = parse_time(fields["time"])
    if isinstance(decision := fields.get("accepted"), str):
        fields["accepted"] = _DECISIONS.get(decision.strip().lower(), decision.strip())
    try:
        return msgspec.convert(fields, Query, strict=False)
    except msgspec.ValidationError as error:
        raise Rejected(f"record has a field of the wrong type: {error}") from None


def check_fields(query: Query) -> None:
    check_size(len(query.audio))
    for name in _TEXT:
        value = getattr(query, name) or ""
        limit = limits.MAX_ID_CHARS if name == "id" else limits.MAX_FIELD_CHARS
        if not isinstance(value, str):
            raise Rejected(f"{name} must be text")
        if len(value) > limit:
            raise Rejected(f"{name} is longer than the limit of {limit} characters")
        if not value.isascii() and value.encode(errors="replace").decode() != value:
            raise Rejected(f"{name} is not valid Unicode")


def check_size(size: int) -> None:
    if size > limits.MAX_RECORD_BYTES:
        raise Rejected(f"record is larger than the limit of {limits.MAX_RECORD_BYTES // 2**20} MiB")


def _as_text(name: str, value: object) -> object:
    if isinstance(value, float) and abs(value) >= 2**53:
        raise Rejected(f"{name} is a number too long to be read exactly; send it as text")
    if type(value) in (int, float):
        return str(value).removesuffix(".0")
    return str(value).strip() or None if isinstance(value, str | UUID | Decimal) else value


def from_base64(text: str) -> bytes:
    """Standard or URL-safe, padded or not, wrapped or not, bare or as a data: URL."""
    if text.startswith("data:"):
        text = text.partition("base64,")[2]
    digits = text.encode(errors="replace").translate(_URL_SAFE, b" \t\r\n=")
    try:
        return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise Rejected("audio is not valid base64") from None
