"""Sorts the uses of one audio into attempts, so that retries count once and replays are found.

Uses that are retries of each other, directly or through other uses, are one attempt. A second
attempt is a replay. The answer is worked out afresh from all the uses that are known, so it does
not depend on the order in which they arrived: uses at 0 s and 400 s are two attempts, and become
one when a use at 200 s arrives.
"""

from typing import NamedTuple, Protocol, TypeVar

from msgspec import Struct, field

from dejavox.ingest.addresses import without_port
from dejavox.thresholds import Thresholds
from dejavox_schemas.internal import QueryInfo


class Sent(Protocol):
    """When a query was sent, and by whom."""

    @property
    def time_ms(self) -> int: ...
    @property
    def speaker(self) -> str: ...
    @property
    def call(self) -> str: ...
    @property
    def source(self) -> str: ...


_S = TypeVar("_S", bound=Sent)


def is_retry(a: Sent, b: Sent, within_ms: int) -> bool:
    """Whether two uses are in one call, or at one account within that time from one caller."""
    if a.call and b.call:
        return a.call == b.call
    if not a.speaker or a.speaker != b.speaker or abs(a.time_ms - b.time_ms) > within_ms:
        return False
    return not (a.source and b.source) or without_port(a.source) == without_port(b.source)


def split_first_attempt(uses: list[_S], within_ms: int) -> tuple[list[_S], list[_S]]:
    """Split sorted uses into the first with its retries, direct or not, and all the others."""
    attempt, others = uses[:1], uses[1:]
    for use in attempt:  # The list grows as retries are found.
        retries = [other for other in others if is_retry(use, other, within_ms)]
        attempt += retries
        others = [other for other in others if other not in retries]
    return attempt, others


class Attempts(NamedTuple):
    """What the uses of one audio count for in their campaign."""

    ids: set[int]
    replayed: bool
    provisional: bool
    """The audio was replayed, unless a retry between the uses has yet to arrive."""


class Use(Struct, array_like=True):
    """One query that held a recording."""

    time_ms: int
    query_hash: int
    speaker: str
    call: str
    extends_a_buffer: bool = False
    """The call also sent a shorter part of this audio, and that query counts for both."""
    source: str = ""
    offset: int = 0
    accepted: bool | None = None
    weight: float = 1
    """The weight of its strongest match: 1 if that is sure, and 0 if it is only a retry."""

    @classmethod
    def of(cls, query: QueryInfo) -> "Use":
        sender = query.speaker, query.call, False, query.source
        return cls(query.time_ms, query.query_hash, *sender, query.position.offset, query.accepted)

    @property
    def order(self) -> tuple[int, int]:
        return self.time_ms, self.offset

    def sort_key(self) -> tuple[int, int, int]:
        return self.time_ms, self.offset, self.query_hash


class AudioUses(Struct, array_like=True):
    campaign_id: int
    earliest: list[Use] = field(default_factory=list)
    """The first use, and as many more as could be its retries."""
    overflowed: bool = False
    """There have been later uses than those. Each of them is an attempt of its own."""
    replay_matched: bool = False
    """A replay match has stood. Without one, the audio may be a prompt or on the allow-list."""

    def add(self, query: QueryInfo, thresholds: Thresholds, *, extends_a_buffer: bool) -> set[int]:
        """Add a use. Returns the id of one that has become too late to be a retry, if any."""
        use = next((use for use in self.earliest if use.query_hash == query.query_hash), None)
        if use is None:
            use = Use.of(query)
            self.earliest = sorted([*self.earliest, use], key=Use.sort_key)
        use.extends_a_buffer |= extends_a_buffer
        later = self.earliest[1 + thresholds.max_retries :]
        del self.earliest[1 + thresholds.max_retries :]
        if not (later and self.replay_matched):
            return set()
        self.overflowed = True
        return {use.query_hash for use in later}

    def attempts(self, thresholds: Thresholds) -> Attempts:
        groups = group_retries(self.earliest, thresholds.retry_ms)
        if groups and not self.replay_matched:
            groups = [self.earliest]
        replayed = len(groups) > 1 or self.overflowed
        # A retry midway would join two uses that are up to twice as far apart.
        provisional = (
            replayed
            and not self.overflowed
            and not split_first_attempt(self.earliest, 2 * thresholds.retry_ms)[1]
        )
        ids = {
            group[0].query_hash
            for group in groups
            if not any(use.extends_a_buffer for use in group)
        }
        return Attempts(ids, replayed, provisional)


def group_retries(uses: list[Use], within_ms: int) -> list[list[Use]]:
    """Split sorted uses into attempts."""
    groups = []
    while uses:
        attempt, uses = split_first_attempt(uses, within_ms)
        groups.append(attempt)
    return groups
