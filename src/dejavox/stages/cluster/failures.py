"""Counts the queries that the verifier rejected, which a search cannot avoid by any disguise."""

from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.cluster.homes import Homes
from dejavox.stages.cluster.runs import Runs
from dejavox.state.table import Table
from dejavox_schemas.internal import QueryInfo, Watched

_GROUP = hashing.digest("failures")


class Failures:
    def __init__(self, table: Table, homes: Homes, rules: Rules) -> None:
        self._runs = Runs(_GROUP, table, homes, rules)
        # A finding lasts for a window after its last failure, and for another after an acceptance.
        self._watch_ms = 2 * rules.close_after_ms

    def count(self, query: QueryInfo, stored_as: int, *, is_covered: bool) -> list[Watched]:
        """Call this when a query comes, and again if its decision comes later.

        A query that is covered by a run of unchecked ones counts for nothing in this run.
        """
        if not query.speaker:
            return []
        slot, failures = hashing.digest(query.tenant, query.speaker), []
        recent = self._runs.read(slot)
        if query.accepted is False and not is_covered:
            recent = self._runs.add_miss(recent, query, stored_as)
            if recent.is_run:
                failures = self._runs.take_unreported(recent)
                until_ms = query.time_ms + self._watch_ms
                recent.watched_until_ms = max(recent.watched_until_ms or until_ms, until_ms)
        elif recent is None:
            return []
        elif query.accepted:
            recent.add_other()
        if recent.watched_until_ms is not None and query.time_ms > recent.watched_until_ms:
            recent.watched_until_ms = None
        if query.accepted is not None:
            self._runs.save(slot, recent)
        return [] if recent.watched_until_ms is None else [Watched(query, failures)]
