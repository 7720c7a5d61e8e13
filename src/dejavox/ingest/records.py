"""A record in the user's own shape becomes a query, by the mapping in the settings."""

import codecs
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import orjson

from dejavox import limits
from dejavox.errors import Rejected
from dejavox.ingest.fields import FIELDS, Reading, check_size, from_base64, read_values
from dejavox.ingest.text import as_text
from dejavox.settings import Settings
from dejavox_schemas.internal import Position

Parts = dict[str, Any]
"""What a path can start from: `body`, `key`, `header` and, for a CloudEvent, `ce`."""

_ONE_TO_A_LINE = "; a file must hold one whole record to a line, as `jq -c` writes them"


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
        self._envelope, self._decisions = settings.envelope, settings.decisions
        self._paths = {name: steps_of(path) for name, path in settings.fields.items()}
        self._filter = [
            (
                steps_of(path),
                {as_text(v) for v in (wanted if isinstance(wanted, list) else [wanted])},
            )
            for path, wanted in settings.filter.items()
        ]
        self._declared = {
            name: getattr(settings, name) for name in ("encoding", "sample_rate", "channels")
        }
        paths = [*self._paths.values(), *(steps for steps, _ in self._filter)]
        self._key_is_json = any(steps[0] == "key" and steps[1:] for steps in paths)
        self._parse: Callable[[bytes], Any] = _json
        if settings.envelope == "avro":
            from dejavox.ingest.avro import avro_parser

            self._parse = avro_parser(settings)

    def read(self, record: Record) -> Reading | None:
        """None for a record that the filter leaves out. A schema registry's outage is raised."""
        if record.is_audio_file:
            values = {"audio": record.value, "id": record.position.topic, **self._declared}
            reading = read_values(values)
            return reading._replace(refusal=record.refusal or reading.refusal)
        parts, refusal = self._outside(record), None
        # Other kinds of event may not even parse, so the body is opened as late as it can be.
        if not self._wanted(parts):
            return None
        try:
            check_size(len(record.value))
            parts |= self._open(record, parts)
        except Rejected as error:
            parts["body"], refusal = None, str(error)
        if not refusal and not self._wanted(parts):
            return None
        values = {name: self._value(name, parts) for name in FIELDS}
        for name, declared in self._declared.items():
            values[name] = values[name] or declared
        reading = read_values(values, self._decisions)
        return reading._replace(refusal=record.refusal or refusal or reading.refusal)

    def parts(self, record: Record) -> Parts:
        """Everything that a path could name. Raises `Rejected`."""
        parts = self._outside(record)
        return parts | self._open(record, parts)

    def _wanted(self, parts: Parts) -> bool:
        return all(
            (value := follow(parts, steps)) is not None and as_text(value) in wanted
            for steps, wanted in self._filter
            if steps[0] in parts or "body" in parts
        )

    def _outside(self, record: Record) -> Parts:
        """The parts that need no look at the record's value."""
        parts: Parts = {"key": record.key, "header": record.headers}
        if self._key_is_json and record.key:
            with suppress(Rejected):
                parts["key"] = _json(record.key)
        if self._envelope == "cloudevents" and _child(record.headers, "ce_specversion"):
            headers = {name.lower(): value for name, value in record.headers.items()}
            parts["ce"] = {name[3:]: v for name, v in headers.items() if name.startswith("ce_")}
        return parts

    def _open(self, record: Record, outside: Parts) -> Parts:
        if self._envelope == "raw":
            return {"body": record.value}
        if self._envelope != "cloudevents":
            return {"body": self._parse(record.value)}
        if "ce" in outside:
            return {"body": _event_data(record.value, _child(record.headers, "content-type"))}
        event = _json(record.value)
        if not isinstance(encoded := event.get("data_base64"), str):
            return {"ce": event, "body": event.get("data")}
        return {
            "ce": event,
            "body": _event_data(from_base64(encoded), event.get("datacontenttype")),
        }

    def _value(self, name: str, parts: Parts) -> Any:
        body = parts["body"]
        if name in self._paths:
            value = follow(parts, self._paths[name])
        elif isinstance(body, dict):
            value = _child(body, name)
        else:
            value = body if name == "audio" else _child(parts["header"], name)
        # A CloudEvent's own source is the service that sent it, and not the caller.
        if value is None and name != "source" and name not in self._paths:
            value = _child(parts.get("ce"), name)
        return value


def _event_data(data: bytes, content_type: object) -> dict[str, Any] | bytes:
    return _json(data) if "json" in as_text(content_type).lower() else data


def _json(data: bytes) -> dict[str, Any]:
    try:
        body = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise Rejected(f"JSON nests deeper than the limit of {limits.MAX_JSON_DEPTH}") from None
        hint = _ONE_TO_A_LINE if data in (b"[", b"{") else ""
        cause = f"{error.msg} at character {error.pos}"
        raise Rejected(f"record is not valid JSON ({cause}){hint}") from None
    if not isinstance(body, dict):
        raise Rejected("record is not a JSON object" + _ONE_TO_A_LINE * isinstance(body, list))
    return body


def steps_of(path: str) -> list[str]:
    """`body.user.id`, `key` or `header.x.y`, whose name is `x.y`. A bare path is in the body."""
    root, _, rest = path.partition(".")
    if root in ("header", "ce"):
        return [root, rest]
    return path.split(".") if root in ("body", "key") else ["body", *path.split(".")]


def follow(value: Any, steps: list[str]) -> Any:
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
