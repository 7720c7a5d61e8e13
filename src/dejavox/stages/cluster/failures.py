"""Counts the queries that the verifier rejected, which a search cannot avoid by any disguise.

It also says which accounts are *watched*. The campaign stage hears of every query at those, since
an open finding there may make them all suspect.
"""

from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.cluster.homes import Homes
from dejavox.stages.cluster.runs import Recent, Runs
from dejavox.state.table import Table
from dejavox_schemas.internal import QueryInfo, Watched

_GROUP = hashing.digest("failures")


class Failures:
    def __init__(self, table: Table, homes: Homes, rules: Rules) -> None:
        self._runs = Runs(_GROUP, table, homes, rules)
        # A finding lasts for a window after its last failure, and for another after an acceptance.
        self._watch_ms = 2 * rules.close_after_ms

    def rejected(self, query: QueryInfo) -> set[int]:
        """Where the account's recent rejected queries are stored."""
        recent = self._runs.read(_slot(query)) if query.speaker else None
        return {miss.stored_as for miss in recent.misses} if recent else set()

    def note_copy(self, query: QueryInfo) -> None:
        """The query is a copy of another at its account."""
        recent = self._runs.read(_slot(query)) or Recent()
        # The time is rounded up to the next hour, so that a flood does not write it every time.
        until_ms = (query.time_ms + self._watch_ms) // 3_600_000 * 3_600_000 + 3_600_000
        if until_ms > (recent.copies_until_ms or 0):
            recent.copies_until_ms = until_ms
            self._runs.save(_slot(query), recent)

    def count(self, query: QueryInfo, stored_as: int, *, is_covered: bool) -> list[Watched]:
        """Call this when a query comes, and again if its decision comes later.

        A query that is covered by a run of unchecked ones counts for nothing in this run.
        """
        if not query.speaker:
            return []
        recent, failures = self._runs.read(_slot(query)), []
        if query.accepted is False:
            recent = recent or Recent()
            if not is_covered:
                recent = self._runs.add_miss(recent, query, stored_as)
                failures = self._runs.take_unreported(recent) if recent.is_run else []
            if is_covered or recent.is_run:
                until_ms = query.time_ms + self._watch_ms
                recent.watched_until_ms = max(recent.watched_until_ms or until_ms, until_ms)
        elif recent is None:
            return []
        elif query.accepted:
            recent.add_other()
        recent.end_watches_before(query.time_ms)
        if query.accepted is not None:
            self._runs.save(_slot(query), recent)
        return [Watched(query, failures)] if recent.is_watched else []


def _slot(query: QueryInfo) -> bytes:
    return hashing.digest(query.tenant, query.speaker)
