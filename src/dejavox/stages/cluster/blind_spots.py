"""Counts the queries that could not be checked, so that nobody can hide by being unreadable.

A run of them is reported at an account, and in a tenant's traffic as one partition sees it.
"""

from collections import Counter

from dejavox import thresholds
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.cluster.homes import Homes
from dejavox.stages.cluster.runs import Runs
from dejavox.state.table import Table
from dejavox_schemas.internal import QueryInfo, Unchecked

_GROUP = hashing.digest("misses")


class BlindSpots:
    def __init__(self, table: Table, homes: Homes, rules: Rules) -> None:
        self._runs = Runs(_GROUP, table, homes, rules)

    def count_checked(self, query: QueryInfo) -> None:
        for slot in _slots(query):
            if recent := self._runs.read(slot):
                recent.add_other()
                self._runs.save(slot, recent)

    def count_unchecked(self, query: QueryInfo, stored_as: int) -> list[Unchecked]:
        """A broken client is blind at many accounts, and an attacker at one."""
        runs = self._runs
        scopes = {slot: runs.add_miss(runs.read(slot), query, stored_as) for slot in _slots(query)}
        in_tenant, *at_account = scopes.values()
        most_at_one = max(Counter(miss.account for miss in in_tenant.misses).values())
        is_spread = most_at_one * thresholds.BROKEN_CLIENT_ACCOUNTS <= len(in_tenant.misses)
        blind = next((each for each in [in_tenant] * is_spread + at_account if each.is_run), None)
        reports = [Unchecked(runs.take_unreported(blind), blind is in_tenant)] if blind else []
        for slot, recent in scopes.items():
            runs.save(slot, recent)
        return reports

    def is_blind(self, query: QueryInfo) -> bool:
        """Whether the query's account has a run of unchecked queries, reported as its own."""
        recent = self._runs.read(_slots(query)[-1])
        return recent is not None and recent.is_run and recent.misses[-1].is_reported

    def restore(self, query: QueryInfo, stored_as: int, number: int) -> None:
        """Count an unchecked query from an earlier format, which was that one of its account's."""
        runs, slot = self._runs, _slots(query)[-1]
        runs.save(slot, runs.add_miss(runs.read(slot), query, stored_as, number))


def _slots(query: QueryInfo) -> list[bytes]:
    """Of the tenant and then, if the query names one, of the account."""
    tenant = hashing.digest(query.tenant)
    return [tenant, hashing.digest(query.tenant, query.speaker)] if query.speaker else [tenant]
