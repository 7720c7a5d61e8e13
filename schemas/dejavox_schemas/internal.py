"""The records that pass between stages, and their MessagePack form.

They are stored as arrays, so the order of fields is part of the format: add fields only at the
end and with a default, or raise `FORMAT` and write a migration.
"""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Literal

import msgspec
from msgspec import Struct

FORMAT = 1
"""The version of these records, of the stored rows, and of the fingerprints inside both."""


class Position(Struct, frozen=True, array_like=True):
    """Where a record was read: a topic's partition and offset, or a file and its line."""

    topic: str
    partition: int | None = None
    offset: int = 0

    def __str__(self) -> str:
        parts = (self.topic, self.partition, self.offset)
        return ":".join(str(part) for part in parts if part is not None)

    @classmethod
    def parse(cls, text: str) -> "Position":
        found = re.fullmatch(r"(.+?)(?::(\d+))?:(\d+)", text)
        if not found:
            raise ValueError(f"{text!r} is not a position")
        return cls(found[1], int(found[2]) if found[2] else None, int(found[3]))


class Sighting(Struct, frozen=True, array_like=True):
    """A query without its audio. The three hashes are 64 bits, salted by the secret."""

    member: int
    """Identifies the query: the same when it is redelivered, and at no other time."""
    take: int
    """What a campaign counts: a query and its retries are one take."""
    digest: int
    """Identifies the decoded audio."""
    time_ms: int
    id: str
    tenant: str
    speaker: str
    source: str
    call: str
    accepted: bool | None
    position: Position
    blocks: bytes = b""
    """Within a call, a hash of each quarter second, which shows one buffer growing into another."""
    length: int = 0
    """The clip's duration in frames."""
    anchors: bytes = b""
    """For a clip longer than a posting holds, four bytes of each anchored key, in time order."""

    @property
    def order(self) -> tuple[int, int]:
        return self.time_ms, self.position.offset


class KeyKind(IntEnum):
    AD_LSH = 0
    COARSE = 1
    FINE = 2
    SPEAKER = 3


class Posting(Struct, frozen=True, array_like=True, tag=0):
    """A query filed under one key, with the frames that it is compared by."""

    key: bytes
    kind: KeyKind
    sighting: Sighting
    frames: bytes
    """A signature in `default`, log FBANK in `paper`. Empty for an unscorable query."""


class Link(IntEnum):
    SIMILAR = 0
    RETRY = 1
    REPLAY = 2
    PAIRED = 3
    UNSCORABLE = 4


class Match(Struct, frozen=True, array_like=True, tag=1):
    """Two queries that belong together, and why."""

    link: Link
    new: Sighting
    old: Sighting
    new_frames: bytes = b""
    old_frames: bytes = b""
    """In `default`, the signatures of similar queries, so that a shared prompt can be told."""


class Tick(Struct, frozen=True, array_like=True, tag=2):
    """Carries the time, as its Kafka timestamp, to a partition that may have no traffic."""

    checked: int = 0
    rejected: int = 0
    """Queries at the sender since its last tick, for the heartbeat."""


class Inspection(Struct, frozen=True, array_like=True, tag=3):
    """FraudWhistler's answer on one query."""

    sighting: Sighting
    outcome: Literal["passed", "flagged", "unknown speaker", "unchecked"]
    reason: str
    false_flag_rate: float

    @property
    def why_unchecked(self) -> str | None:
        if self.outcome in ("passed", "flagged"):
            return None
        cause = "unknown speaker" if self.outcome == "unknown speaker" else self.reason
        return f"not checked for a one-shot attack: {cause}"


class Fingerprint(Struct, frozen=True):
    """What the first stage makes of one record."""

    id: str
    outcome: Literal["scored", "unscorable", "rejected", "filtered"]
    postings: list[Posting]
    reason: str | None = None
    inspection: Inspection | None = None


Message = Posting | Match | Tick | Inspection

_decoder = msgspec.msgpack.Decoder(list[Message])


def pack(messages: Sequence[Message], max_bytes: int) -> Iterator[bytes]:
    """A Kafka record holds several messages for its partition."""
    record = msgspec.msgpack.encode(messages)
    if len(record) <= max_bytes or len(messages) == 1:
        yield record
    else:
        yield from pack(messages[: len(messages) // 2], max_bytes)
        yield from pack(messages[len(messages) // 2 :], max_bytes)


def unpack(record: bytes) -> list[Message]:
    return _decoder.decode(record)
