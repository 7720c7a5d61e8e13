"""Alerts read back, from any of the three formats, for the commands that show them."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
import orjson

from dejavox.alerts import cef
from dejavox_schemas.internal import Position
from dejavox_schemas.ocsf import DetectionFinding

_CEF_PAIR = re.compile(r"(\w+)=((?:\\.|[^\\=])*?)(?= \w+=|$)")


@dataclass(frozen=True)
class Alert:
    uid: str
    time: datetime
    activity: str
    severity: str
    reason: str
    accounts: list[str]
    positions: list[Position]


def read_alert(line: bytes) -> Alert | None:
    """None for a line that is not one of Dejavox's alerts."""
    try:
        if line.startswith(b"CEF:"):
            return _from_cef(line.decode().rstrip("\r\n"))
        body = orjson.loads(line)
        return (
            _from_ecs(body)
            if "ecs" in body
            else _from_ocsf(msgspec.convert(body, DetectionFinding))
        )
    except (ValueError, LookupError, TypeError):
        return None


def _from_ocsf(alert: DetectionFinding) -> Alert:
    return Alert(
        alert.finding_info.uid,
        datetime.fromtimestamp(alert.time / 1000, UTC),
        alert.activity_name.lower(),
        alert.severity.lower(),
        alert.message,
        list(dict.fromkeys(e.user.uid for e in alert.evidences if e.user)),
        [Position(e.data.topic, e.data.partition, e.data.offset) for e in alert.evidences],
    )


def _from_ecs(alert: dict[str, Any]) -> Alert:
    own = alert["dejavox"]
    return Alert(
        own["finding"],
        datetime.fromisoformat(alert["@timestamp"]),
        alert["event"]["action"],
        own["severity"],
        alert["message"],
        alert["related"]["user"],
        [Position(m["topic"], m["partition"], m["offset"]) for m in own["members"]],
    )


def _from_cef(line: str) -> Alert:
    *_, level, extension = line.split("|", 7)
    fields = {key: re.sub(r"\\([\\=])", r"\1", text) for key, text in _CEF_PAIR.findall(extension)}
    severities = {str(number): severity.name.lower() for severity, number in cef.SEVERITY.items()}
    return Alert(
        fields["cs1"],
        datetime.fromtimestamp(int(fields["rt"]) / 1000, UTC),
        fields["act"],
        severities[level],
        fields["msg"],
        fields["cs3"].split(",") if "cs3" in fields else [],
        [Position.parse(text) for text in fields.get("cs5", "").split(",") if text],
    )
