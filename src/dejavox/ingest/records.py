"""A record in the user's own shape becomes a query, by the mapping in the settings."""

import codecs
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from dejavox import limits
from dejavox.errors import Rejected
from dejavox.ingest.fields import FIELDS, check_size, to_query
from dejavox.settings import Settings
from dejavox_schemas.internal import Position
from dejavox_schemas.public import Query

_Parts = dict[str, Any]
"""What a path can start from: `body`, `key`, `header` and, for a CloudEvent, `ce`."""


@dataclass(frozen=True)
class Record:
    """A Kafka record, a line of a file, or an audio file."""

    value: bytes = field(repr=False)
    position: Position
    received_ms: int
    key: bytes | None = None
    headers: Mapping[str, bytes | None] = field(default_factory=dict)
    is_audio_file: bool = False
    refusal: str | None = None
    """Why it could not be read at all."""


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._envelope = settings.envelope
        self._paths = {name: _steps(path) for name, path in settings.fields.items()}
        self._filter = [
            (_steps(path), {_text(v) for v in (wanted if isinstance(wanted, list) else [wanted])})
            for path, wanted in settings.filter.items()
        ]
        self._declared = {
            name: getattr(settings, name) for name in ("encoding", "sample_rate", "channels")
        }
        self._parse: Callable[[bytes], Any] = _json
        if settings.envelope == "avro":
            from dejavox.ingest.avro import avro_parser

            self._parse = avro_parser(settings)

    def read(self, record: Record) -> Query | None:
        """None for a record that the filter leaves out. Raises `Rejected`."""
        if record.refusal:
            raise Rejected(record.refusal)
        check_size(len(record.value))
        if record.is_audio_file:
            return Query(record.value, record.position.topic, **self._declared)
        parts: _Parts = {"key": record.key, "header": record.headers}
        # Other kinds of event may not even parse, so the body is opened as late as it can be.
        if not self._wanted(parts):
            return None
        parts |= self._open(record)
        if not self._wanted(parts):
            return None
        values = {name: self._value(name, parts) for name in FIELDS}
        for name, declared in self._declared.items():
            values[name] = values[name] or declared
        try:
            return to_query(values)
        except Rejected as error:
            error.query_id = None if values["id"] is None else _text(values["id"])
            raise

    def _wanted(self, parts: _Parts) -> bool:
        return all(
            _text(_follow(parts, steps)) in wanted
            for steps, wanted in self._filter
            if steps[0] in parts or "body" in parts
        )

    def _open(self, record: Record) -> _Parts:
        if self._envelope == "raw":
            return {"body": record.value}
        if self._envelope != "cloudevents":
            return {"body": self._parse(record.value)}
        headers = {name.lower(): value for name, value in record.headers.items()}
        if "ce_specversion" in headers:
            event = {name[3:]: value for name, value in headers.items() if name.startswith("ce_")}
            is_json = b"json" in (headers.get("content-type") or b"").lower()
            return {"ce": event, "body": _json(record.value) if is_json else record.value}
        event = _json(record.value)
        return {"ce": event, "body": event.get("data", event.get("data_base64"))}

    def _value(self, name: str, parts: _Parts) -> Any:
        body = parts["body"]
        if name in self._paths:
            value = _follow(parts, self._paths[name])
        elif isinstance(body, dict):
            value = _child(body, name)
        else:
            value = body if name == "audio" else _child(parts["header"], name)
        if value is None and name in ("id", "time") and name not in self._paths:
            value = _child(parts.get("ce"), name)
        return _text(value) if isinstance(value, bytes) and name != "audio" else value


def _json(data: bytes) -> dict[str, Any]:
    try:
        body = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise Rejected(f"JSON nests deeper than the limit of {limits.MAX_JSON_DEPTH}") from None
        raise Rejected(f"record is not valid JSON ({error.msg} at character {error.pos})") from None
    if not isinstance(body, dict):
        raise Rejected("record is not a JSON object")
    return body


def _steps(path: str) -> list[str]:
    """`body.user.id`, `key` or `header.x.y`, whose name is `x.y`. A bare path is in the body."""
    root, _, rest = path.partition(".")
    if root in ("header", "ce"):
        return [root, rest]
    return path.split(".") if root in ("body", "key") else ["body", *path.split(".")]


def _follow(value: Any, steps: list[str]) -> Any:
    for step in steps:
        value = _child(value, step)
    return value


def _child(parent: Any, name: str) -> Any:
    """By name in any letter case, or by index."""
    if isinstance(parent, list):
        return parent[int(name)] if name.isdecimal() and int(name) < len(parent) else None
    if not isinstance(parent, dict):
        return None
    if name in parent:
        return parent[name]
    return next((value for key, value in parent.items() if key.lower() == name.lower()), None)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict | list):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)
