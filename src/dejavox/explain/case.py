"""Gathers what is known about one finding: its alerts, and its members as they were sent."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dejavox.alerts import short
from dejavox.alerts.reading import Alert, read_alert
from dejavox.audio import Samples
from dejavox.audio.decode import decode_query
from dejavox.errors import DejavoxError, Rejected
from dejavox.ingest.files import Inputs
from dejavox.ingest.records import Reader, Record
from dejavox.ingest.times import epoch_ms
from dejavox.settings import Settings
from dejavox_schemas.finding import Member
from dejavox_schemas.internal import Position


@dataclass(frozen=True)
class Exhibit:
    """One member. With no samples, `lost` says why, and the rest is only what the alert says."""

    member: Member
    score: float | None = None
    accepted: bool | None = None
    samples: Samples | None = None
    lost: str = ""


def history(lines: Iterable[bytes], finding: str, where: str) -> list[Alert]:
    """The alerts of the finding whose uid is `finding`, or begins with it."""
    alerts = [alert for alert in map(read_alert, lines) if alert and alert.uid.startswith(finding)]
    uids = sorted({alert.uid for alert in alerts})
    if not uids:
        raise DejavoxError(f"{where} has no finding {finding}. Use the uid that an alert gives.")
    if len(uids) > 1:
        raise DejavoxError(f"{len(uids)} findings begin with {finding}: {', '.join(uids[:5])}.")
    # An alert may have been delivered twice.
    return list({(a.activity, a.severity, a.reason): a for a in alerts}.values())


def listed_members(alerts: list[Alert]) -> list[Member]:
    """From every alert, since each lists only a few."""
    return list({m.position: m for alert in alerts for m in alert.members}.values())


def records_in_files(positions: Collection[Position]) -> Iterator[Record]:
    for path in {position.topic for position in positions}:
        if Path(path).is_file():
            yield from (record for record in Inputs([path]) if record.position in positions)


def exhibits(alerts: list[Alert], records: Iterable[Record], settings: Settings) -> list[Exhibit]:
    """In order of time."""
    reader, by_position = Reader(settings), {record.position: record for record in records}
    accounts = {account for alert in alerts for account in alert.accounts}
    found = []
    for member in listed_members(alerts):
        try:
            if member.position not in by_position:
                raise Rejected("the record is no longer there")
            found.append(_exhibit(member, by_position[member.position], reader, accounts, settings))
        except Rejected as error:
            found.append(Exhibit(member, lost=str(error)))
    return sorted(found, key=lambda exhibit: exhibit.member.time_ms)


def _exhibit(
    member: Member, record: Record, reader: Reader, accounts: set[str], settings: Settings
) -> Exhibit:
    reading = reader.read(record)
    if reading is None:
        raise Rejected("the filter leaves the record out")
    if reading.refusal:
        raise Rejected(reading.refusal)
    query = reading.query
    query_id = query.id or str(record.position)
    if member.id and member.id not in (query_id, short(query_id)):
        raise Rejected("another record is there now")
    if not member.id:
        # CEF lists only positions. An account that the alert hid under a pseudonym stays hidden.
        time_ms = record.received_ms if query.time is None else epoch_ms(query.time)
        account = query.speaker if query.speaker in accounts else ""
        member = Member(
            min(time_ms, record.received_ms),
            query_id,
            account or "",
            query.source or "",
            member.position,
        )
    return Exhibit(member, query.score, query.accepted, decode_query(query, settings.channel))
