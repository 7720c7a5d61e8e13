"""Counts the queries that could not be checked, so that nobody can hide by being unreadable.

One rule serves an account, and a tenant's traffic as one partition sees it: the unchecked queries
are reported when there are enough of them, and they are most of the recent ones.
"""

from collections import Counter

import msgspec
from msgspec import Struct, field

from dejavox import thresholds
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.cluster.homes import Homes
from dejavox.state.table import Table
from dejavox_schemas.internal import QueryInfo, Unchecked

_GROUP = hashing.digest("misses")


class _Miss(Struct, array_like=True, order=True):
    """One unchecked query."""

    number: int
    time_ms: int
    stored_as: int
    account: int
    is_reported: bool = False


class _Recent(Struct, array_like=True):
    """It is stored only while it has a miss, so healthy traffic costs no writes."""

    latest: int = 0
    """Counts up with every query, checked or not."""
    misses: list[_Miss] = field(default_factory=list)


_decoder = msgspec.msgpack.Decoder(_Recent)


class BlindSpots:
    def __init__(self, table: Table, homes: Homes, rules: Rules) -> None:
        self._table, self._homes, self._window_ms = table, homes, rules.window_ms

    def count_checked(self, query: QueryInfo) -> None:
        for slot in _slots(query):
            if row := self._table.get(_GROUP, slot):
                recent = _decoder.decode(row)
                recent.latest += 1
                self._save(slot, recent)

    def count_unchecked(self, query: QueryInfo, stored_as: int) -> list[Unchecked]:
        """A broken client is blind at many accounts, and an attacker at one."""
        scopes = {slot: self._with_miss(slot, query, stored_as) for slot in _slots(query)}
        in_tenant, *at_account = scopes.values()
        most_at_one = max(Counter(miss.account for miss in in_tenant.misses).values())
        is_spread = most_at_one * thresholds.BROKEN_CLIENT_ACCOUNTS <= len(in_tenant.misses)
        blind = next(filter(_is_blind, [in_tenant] * is_spread + at_account), None)
        reports = [Unchecked(self._take_unreported(blind), blind is in_tenant)] if blind else []
        for slot, recent in scopes.items():
            self._save(slot, recent)
        return reports

    def restore(self, query: QueryInfo, stored_as: int, number: int) -> None:
        """Count an unchecked query from an earlier format, which was that one of its account's."""
        slot = _slots(query)[-1]
        self._save(slot, self._with_miss(slot, query, stored_as, number))

    def _with_miss(
        self, slot: bytes, query: QueryInfo, stored_as: int, number: int | None = None
    ) -> _Recent:
        row = self._table.get(_GROUP, slot)
        recent = _decoder.decode(row) if row else _Recent()
        number = recent.latest + 1 if number is None else number
        account = hashing.number(query.speaker or stored_as) >> 48
        misses = [
            miss
            for miss in recent.misses
            if miss.stored_as != stored_as and miss.time_ms >= query.time_ms - self._window_ms
        ]
        misses.append(_Miss(number, query.time_ms, stored_as, account))
        return _pruned(_Recent(max(recent.latest, number), sorted(misses)))

    def _take_unreported(self, recent: _Recent) -> list[QueryInfo]:
        stored = [self._homes.get(miss.stored_as) for miss in recent.misses if not miss.is_reported]
        for miss in recent.misses:
            miss.is_reported = True
        return [each.query for each in stored if each]

    def _save(self, slot: bytes, recent: _Recent) -> None:
        recent = _pruned(recent)
        self._table.put(_GROUP, slot, msgspec.msgpack.encode(recent) if recent.misses else None)


def _pruned(recent: _Recent) -> _Recent:
    """So few queries are recent that enough unchecked ones are also most of them."""
    oldest = recent.latest - 2 * (thresholds.UNCHECKED_QUERIES - 1)
    recent.misses = [miss for miss in recent.misses if miss.number >= oldest]
    return recent


def _is_blind(recent: _Recent) -> bool:
    return len(recent.misses) >= thresholds.UNCHECKED_QUERIES


def _slots(query: QueryInfo) -> list[bytes]:
    """Of the tenant and then, if the query names one, of the account."""
    tenant = hashing.digest(query.tenant)
    return [tenant, hashing.digest(query.tenant, query.speaker)] if query.speaker else [tenant]
