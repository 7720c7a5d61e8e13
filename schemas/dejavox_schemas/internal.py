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

FORMAT = 2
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


class ChannelKeys(Struct, frozen=True, array_like=True):
    anchor_keys: bytes
    """Four bytes of each."""
    loudest_hash: int
    """Of the half second around the loudest sample. A machine plays a prompt alike each time."""


class QueryInfo(Struct, frozen=True, array_like=True):
    """A query without its audio. The three hashes are 64 bits, salted by the secret."""

    query_hash: int
    """Identifies the query: the same when it is redelivered, and at no other time."""
    attempt_id: int
    """Shared by the queries in which one account, or one call, sends the same audio."""
    audio_hash: int
    """Identifies the decoded samples."""
    time_ms: int
    id: str
    tenant: str
    speaker: str
    source: str
    call: str
    accepted: bool | None
    position: Position
    block_hashes: bytes = b""
    """Within a call, a hash of each quarter second, which shows one buffer growing into another."""
    frame_count: int = 0
    """The clip's duration, in FBANK frames."""
    anchor_keys: bytes = b""
    """For a clip longer than a posting holds, four bytes of each anchored key, in time order."""
    channel_keys: tuple[ChannelKeys, ...] = ()
    """If the channels differ, one for each party that speaks."""

    @property
    def order(self) -> tuple[int, int]:
        """Sorts queries by time, and by offset where their times are equal."""
        return self.time_ms, self.position.offset


class KeyKind(IntEnum):
    AD_LSH = 0
    COARSE = 1
    FINE = 2
    SPEAKER = 3


class Posting(Struct, frozen=True, array_like=True, tag=0):
    """A query filed under one key, as in an inverted index. A key's postings are its bucket."""

    key: bytes
    kind: KeyKind
    query: QueryInfo
    features: bytes
    """A signature in `default`, and float log FBANK in `paper`. Empty for an unscorable query."""
    sketch: bytes = b""
    """In `default`, the waveform sketch of the same frames."""


class Link(IntEnum):
    """Why two queries belong together."""

    SIMILAR = 0
    """One is an altered copy of the other."""
    RETRY = 1
    """A client sent the same audio again, or a longer buffer of it, as part of one attempt."""
    REPLAY = 2
    """The same audio was sent again, and no query seen so far makes that a retry."""
    PAIRED = 3
    """Each is half of a different near-identical pair, at one account."""
    UNSCORABLE = 4
    """Both are among many queries with no speech, at one account."""


class Match(Struct, frozen=True, array_like=True, tag=1):
    """Two queries that belong together. `new` is the one that reached their bucket later."""

    link: Link
    new: QueryInfo
    old: QueryInfo
    new_signature: bytes = b""
    old_signature: bytes = b""
    new_sketch: bytes = b""
    old_sketch: bytes = b""
    """In `default`, what matched, so that the campaign stage can tell a prompt from an attack."""


class Tick(Struct, frozen=True, array_like=True, tag=2):
    """Carries the time, as its Kafka timestamp, to a partition that may have no traffic."""

    checked: int = 0
    rejected: int = 0
    """Queries at the sender since its last tick, for the heartbeat."""


class OneShotResult(Struct, frozen=True, array_like=True, tag=3):
    """The one-shot check's answer on one query."""

    query: QueryInfo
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
    position: Position
    outcome: Literal["scored", "unscorable", "rejected", "filtered"]
    postings: list[Posting] = []
    reason: str | None = None
    one_shot: OneShotResult | None = None
    dropped: tuple[str, ...] = ()
    """The names of the query's fields that were dropped or cut."""

    @property
    def query(self) -> QueryInfo | None:
        """None if the record was filed under no key."""
        return self.postings[0].query if self.postings else None


Message = Posting | Match | Tick | OneShotResult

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
