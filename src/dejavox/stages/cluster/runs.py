"""Finds a *run*: enough queries that went wrong, where those are also most of the recent ones."""

import msgspec
from msgspec import Struct, field

from dejavox import thresholds
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.cluster.homes import Homes
from dejavox.state.table import Table
from dejavox_schemas.internal import QueryInfo


class Miss(Struct, array_like=True, order=True):
    """One query that went wrong."""

    number: int
    time_ms: int
    stored_as: int
    account: int
    is_reported: bool = False


class Recent(Struct, array_like=True):
    """It is stored only while it has something to remember, so healthy traffic costs no writes."""

    latest: int = 0
    """Counts up with every query, whether it went wrong or not."""
    misses: list[Miss] = field(default_factory=list)
    watched_until_ms: int | None = None
    """Until then, the campaign stage wants to hear of every query."""
    copies_until_ms: int | None = None
    """Until then it wants the same, if there is any miss: the account has sent copies."""

    @property
    def is_watched(self) -> bool:
        return bool(self.watched_until_ms or (self.copies_until_ms and self.misses))

    def end_watches_before(self, time_ms: int) -> None:
        if time_ms > (self.watched_until_ms or 0):
            self.watched_until_ms = None
        if time_ms > (self.copies_until_ms or 0):
            self.copies_until_ms = None

    @property
    def is_run(self) -> bool:
        return len(self.misses) >= thresholds.RUN_QUERIES

    def add_other(self) -> None:
        """Count a query that did not go wrong."""
        self.latest += 1
        self.prune()

    def prune(self) -> None:
        """So few queries are recent that enough misses are also most of them."""
        oldest = self.latest - 2 * (thresholds.RUN_QUERIES - 1)
        self.misses = [miss for miss in self.misses if miss.number >= oldest]


_decoder = msgspec.msgpack.Decoder(Recent)


class Runs:
    """One way of going wrong. Each slot, such as an account, is counted by itself."""

    def __init__(self, group: bytes, table: Table, homes: Homes, rules: Rules) -> None:
        self._group, self._table, self._homes = group, table, homes
        self._window_ms = rules.window_ms

    def read(self, slot: bytes) -> Recent | None:
        row = self._table.get(self._group, slot)
        return _decoder.decode(row) if row else None

    def save(self, slot: bytes, recent: Recent) -> None:
        is_needed = recent.misses or recent.watched_until_ms or recent.copies_until_ms
        self._table.put(self._group, slot, msgspec.msgpack.encode(recent) if is_needed else None)

    def add_miss(
        self, recent: Recent | None, query: QueryInfo, stored_as: int, number: int | None = None
    ) -> Recent:
        recent = recent or Recent()
        number = recent.latest + 1 if number is None else number
        account = hashing.number(query.speaker or stored_as) >> 48
        misses = [
            miss
            for miss in recent.misses
            if miss.stored_as != stored_as and miss.time_ms >= query.time_ms - self._window_ms
        ]
        recent.misses = sorted([*misses, Miss(number, query.time_ms, stored_as, account)])
        recent.latest = max(recent.latest, number)
        recent.prune()
        return recent

    def take_unreported(self, recent: Recent) -> list[QueryInfo]:
        stored = [self._homes.decided(m.stored_as) for m in recent.misses if not m.is_reported]
        for miss in recent.misses:
            miss.is_reported = True
        return [each.query for each in stored if each]
