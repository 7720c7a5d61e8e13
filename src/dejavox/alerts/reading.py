"""Alerts read back, from any of the three formats, for the commands that show them."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
import orjson

from dejavox.alerts import cef, terms
from dejavox.ingest.times import epoch_ms
from dejavox_schemas.finding import Member
from dejavox_schemas.internal import Position
from dejavox_schemas.ocsf import DetectionFinding, Evidence

_CEF_PAIR = re.compile(r"(\w+)=((?:\\.|[^\\=])*?)(?= \w+=|$)")
_CEF_POSITION = re.compile(r"(.+?:\d+)(?:,|$)")


@dataclass(frozen=True)
class Alert:
    uid: str
    time: datetime
    activity: str
    severity: str
    reason: str
    accounts: list[str]
    title: str
    count: int
    members: list[Member]
    """From CEF, each has only its position."""
    merged_into: str | None
    sources: list[str]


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
        alert.finding_info.title,
        alert.count,
        [_member(evidence) for evidence in alert.evidences],
        alert.unmapped.merged_into,
        terms.distinct(_member(evidence).source for evidence in alert.evidences),
    )


def _member(evidence: Evidence) -> Member:
    data, user, endpoint = evidence.data, evidence.user, evidence.src_endpoint
    source = (endpoint and (endpoint.ip or endpoint.uid)) or ""
    position = Position(data.topic, data.partition, data.offset)
    return Member(data.time, data.id, user.uid if user else "", source, position, data.call or "")


def _from_ecs(alert: dict[str, Any]) -> Alert:
    own = alert["dejavox"]
    return Alert(
        own["finding"],
        datetime.fromisoformat(alert["@timestamp"]),
        alert["event"]["action"],
        own["severity"],
        alert["message"],
        alert["related"]["user"],
        alert["rule"]["name"],
        own["count"],
        [
            Member(
                epoch_ms(m["time"]),
                m["id"],
                m["account"],
                m["source"],
                Position(m["topic"], m["partition"], m["offset"]),
                m.get("call", ""),
            )
            for m in own["members"]
        ],
        own["merged_into"],
        terms.distinct(m["source"] for m in own["members"]),
    )


def _from_cef(line: str) -> Alert:
    *_, title, level, extension = line.split("|", 7)
    fields = {key: re.sub(r"\\([\\=])", r"\1", text) for key, text in _CEF_PAIR.findall(extension)}
    positions = fields.get("cs5", "")
    severities = {str(number): severity.name.lower() for severity, number in cef.SEVERITY.items()}
    return Alert(
        fields["cs1"],
        datetime.fromtimestamp(int(fields["rt"]) / 1000, UTC),
        fields["act"],
        severities[level],
        fields["msg"],
        fields["cs3"].split(",") if "cs3" in fields else [],
        title,
        int(fields["cnt"]),
        [Member(0, "", "", "", Position.parse(p)) for p in _CEF_POSITION.findall(positions)],
        fields.get("cs6"),
        fields["cs4"].split(",") if "cs4" in fields else [],
    )
