"""Sorts the uses of one audio into attempts, so that retries count once and replays are found.

Uses that are retries of each other, directly or through other uses, are one attempt. A second
attempt is a replay. The answer is worked out afresh from all the uses that are known, so it does
not depend on the order in which they arrived: uses at 0 s and 400 s are two attempts, and become
one when a use at 200 s arrives.
"""

import itertools
from typing import NamedTuple

from msgspec import Struct, field

from dejavox import thresholds
from dejavox.stages.retries import is_retry
from dejavox_schemas.internal import QueryInfo


class Attempts(NamedTuple):
    """What the uses of one audio count for in their campaign."""

    ids: set[int]
    replayed: bool
    accepted: bool
    """The audio was replayed, and the verifier accepted one of its uses."""
    provisional: bool
    """The audio was replayed, unless a retry between the uses has yet to arrive."""


class Use(Struct, array_like=True, order=True):
    time_ms: int
    query_hash: int
    speaker: str
    call: str
    extends_a_buffer: bool = False
    """The call also sent a shorter part of this audio, and that query counts for both."""
    source: str = ""

    @classmethod
    def of(cls, query: QueryInfo) -> "Use":
        return cls(query.time_ms, query.query_hash, query.speaker, query.call, source=query.source)


class AudioUses(Struct, array_like=True):
    campaign_id: int
    earliest: list[Use] = field(default_factory=list)
    """The first use, and as many more as could be its retries."""
    overflowed: bool = False
    """There have been later uses than those. Each of them is an attempt of its own."""
    accepted: bool = False
    replay_matched: bool = False
    """A replay match has stood. Without one, the audio may be a prompt or on the allow-list."""

    def add(self, query: QueryInfo, *, extends_a_buffer: bool) -> set[int]:
        """Returns the id of a use that has become too late to be a retry, if there is one."""
        use = next((use for use in self.earliest if use.query_hash == query.query_hash), None)
        if use is None:
            use = Use.of(query)
            self.earliest = sorted([*self.earliest, use])
        use.extends_a_buffer |= extends_a_buffer
        self.accepted |= bool(query.accepted)
        later = self.earliest[1 + thresholds.MAX_RETRIES :]
        del self.earliest[1 + thresholds.MAX_RETRIES :]
        if not (later and self.replay_matched):
            return set()
        self.overflowed = True
        return {use.query_hash for use in later}

    def attempts(self) -> Attempts:
        groups = _group_retries(self.earliest, thresholds.RETRY_MS)
        if groups and not self.replay_matched:
            groups = [self.earliest]
        replayed = len(groups) > 1 or self.overflowed
        # A retry midway would join two uses that are up to twice as far apart.
        provisional = (
            replayed
            and not self.overflowed
            and are_all_retries(self.earliest, 2 * thresholds.RETRY_MS)
        )
        ids = {
            min(group).query_hash
            for group in groups
            if not any(use.extends_a_buffer for use in group)
        }
        return Attempts(ids, replayed, replayed and self.accepted, provisional)


def are_all_retries(uses: list[Use], within_ms: int) -> bool:
    """Usually each is a retry of the one before, or the first has none, which is quick to see."""
    if all(is_retry(a, b, within_ms) for a, b in itertools.pairwise(uses)):
        return True
    first_has_one = any(is_retry(uses[0], other, within_ms) for other in uses[1:])
    return first_has_one and len(_group_retries(uses, within_ms)) == 1


def _group_retries(uses: list[Use], within_ms: int) -> list[list[Use]]:
    groups: list[list[Use]] = []
    for use in uses:
        joined, apart = [use], []
        for group in groups:
            if any(is_retry(use, other, within_ms) for other in group):
                joined += group
            else:
                apart.append(group)
        groups = [*apart, joined]
    return groups
