"""Which stage follows which, by what key, and what a tick does.

    queries ─► fingerprint ─► POSTINGS ─► cluster ─► MATCHES ─► campaign ─► ALERTS, FLAGGED
       │            └─► DEAD_LETTERS                    ▲
       └─────► one-shot check ──────────────────────────┘

Postings are partitioned by their bucket's key, and matches by tenant. The Faust agents, `scan`, the
Python API and the tests' driver all run this topology, and differ only in how a stream travels.

A tick carries the time along a stream, in order with its other messages. The campaign stage closes
findings by it, so a backlog closes nothing early. A tick's work is bounded, and a stage that has
more to do returns another tick, which goes back to the same partition. Deleting expired rows does
not wait for a tick: see `expiry.py`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from dejavox.alerts.terms import json_line
from dejavox.rules import Rules
from dejavox.runtime.allowlist import AllowList
from dejavox.stages import hashing
from dejavox.stages.campaign.stage import CampaignStage
from dejavox.stages.cluster.stage import ClusterStage
from dejavox.stages.outputs import Output
from dejavox.state.table import Table
from dejavox_schemas import internal
from dejavox_schemas.finding import Finding
from dejavox_schemas.internal import (
    Fingerprint,
    Match,
    Message,
    OneShotResult,
    Position,
    Posting,
    Tick,
)
from dejavox_schemas.public import DeadLetter, Verdict

_RECORD_BYTES = 512 * 2**10


class Stream(StrEnum):
    """On Kafka, each is a topic."""

    POSTINGS = "postings"
    MATCHES = "matches"
    ALERTS = "alerts"
    FLAGGED = "flagged"
    DEAD_LETTERS = "dead_letters"


STREAM_OF: dict[type, Stream] = {
    Posting: Stream.POSTINGS,
    Match: Stream.MATCHES,
    OneShotResult: Stream.MATCHES,
}
"""The stream of each message that one stage passes to another."""


class Place(NamedTuple):
    """One partition of a stream that a stage reads."""

    stream: Stream
    partition: int


class Outgoing(NamedTuple):
    """One serialised record. With no partition, the producer chooses one by the key."""

    stream: Stream
    value: bytes
    partition: int | None = None
    key: bytes | None = None


def after_fingerprint(fingerprint: Fingerprint) -> list[Output]:
    if fingerprint.outcome == "rejected":
        return [_dead_letter(fingerprint.position, fingerprint.reason)]
    return [*fingerprint.postings]


def after_one_shot(result: OneShotResult | None) -> list[Output]:
    if result and result.outcome == "unknown speaker":
        return [_dead_letter(result.query.position, result.why_unchecked)]
    return [result] if result and result.outcome in ("passed", "flagged") else []


def without_repeated_matches(outputs: Iterable[Output]) -> list[Output]:
    """Several of a query's keys may find the same match, which need go on only once."""
    unique = {out if isinstance(out, Match) else n: out for n, out in enumerate(outputs)}
    return list(unique.values())


@dataclass(frozen=True)
class Topology:
    rules: Rules
    allow_list: AllowList
    partitions: int = 1
    campaign_partitions: int = 1

    def stage(self, stream: Stream, table: Table) -> ClusterStage | CampaignStage:
        """The stage that reads a stream, for the partition whose state is `table`."""
        if stream is Stream.POSTINGS:
            return ClusterStage(table, self.rules)
        return CampaignStage(table, self.rules, lambda: self.allow_list.entries)

    def place_of(self, message: Posting | Match | OneShotResult) -> Place:
        stream = STREAM_OF[type(message)]
        if isinstance(message, Posting):
            return Place(stream, int.from_bytes(message.key) % self.partitions)
        tenant = message.new.tenant if isinstance(message, Match) else message.query.tenant
        return Place(stream, hashing.number(tenant) % self.campaign_partitions)

    def serialise(
        self,
        outputs: Iterable[Output],
        format_alert: Callable[[Finding], bytes],
    ) -> Iterator[Outgoing]:
        """The records that carry some outputs. Messages for one partition share a record."""
        messages: defaultdict[Place, list[Message]] = defaultdict(list)
        for output in without_repeated_matches(outputs):
            match output:
                case Posting() | Match() | OneShotResult():
                    messages[self.place_of(output)].append(output)
                case Finding():
                    yield Outgoing(Stream.ALERTS, format_alert(output), key=output.uid.encode())
                case Verdict():
                    key = (output.campaign or "").encode()
                    yield Outgoing(Stream.FLAGGED, json_line(output), key=key)
                case DeadLetter():
                    yield Outgoing(Stream.DEAD_LETTERS, json_line(output))
        for place, together in messages.items():
            for record in internal.pack(together, _RECORD_BYTES):
                yield Outgoing(place.stream, record, place.partition)


def tick_record(place: Place, tick: Tick | None = None) -> Outgoing:
    (value,) = internal.pack([tick or Tick()], _RECORD_BYTES)
    return Outgoing(place.stream, value, place.partition)


def _dead_letter(position: Position, reason: str | None) -> DeadLetter:
    return DeadLetter(position.topic, position.partition or 0, position.offset, reason or "")
