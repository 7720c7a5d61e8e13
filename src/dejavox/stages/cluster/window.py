"""What an account has done lately, and the rules that read it.

A window is sorted by the queries' own times. A query is inserted or updated, and each rule is then
worked out afresh, so neither the order of arrival nor a redelivery changes the answer.
"""

import bisect
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, field

from dejavox.rules import Rules
from dejavox.thresholds import Thresholds
from dejavox_schemas.internal import Pattern


class RecentQuery(Struct, array_like=True, order=True, omit_defaults=True, gc=False):
    time_ms: int
    offset: int
    number: int
    """The number under which the query is stored."""
    is_checked: bool
    accepted: bool | None = None
    patterns: tuple[Pattern, ...] = ()
    """The runs that the campaign stage has been told it is in."""
    account: int = 0
    """In a tenant's window, a short hash of the account."""


class OneShotCheck(Struct, array_like=True, order=True, gc=False):
    time_ms: int
    audio_hash: int
    flagged: bool


class AccountWindow(Struct, array_like=True):
    queries: list[RecentQuery] = field(default_factory=list)
    checks: list[OneShotCheck] = field(default_factory=list)
    watched_until_ms: int = 0
    """Until then a finding about the account may be open, so each of its queries is reported."""

    def put(self, query: RecentQuery) -> RecentQuery:
        """Insert a query or update its decision, and return its entry."""
        for known in self.queries:
            if known.number == query.number:
                known.accepted = query.accepted
                return known
        bisect.insort(self.queries, query, key=lambda q: (q.time_ms, q.offset, q.number))
        return query

    def put_check(self, check: OneShotCheck, rules: Rules) -> None:
        """Insert a check. Each audio counts once, since it always gets the same answer."""
        others = (other for other in self.checks if other.audio_hash != check.audio_hash)
        latest = sorted([*others, check])[-rules.thresholds.one_shot_checks :]
        self.checks = [c for c in latest if c.time_ms >= latest[-1].time_ms - rules.window_ms]

    def trim(self, time_ms: int, rules: Rules) -> None:
        """Drop what can no longer matter. Queries with no decision push no decision out."""
        most, since_ms = rules.thresholds.account_queries, time_ms - rules.watch_ms
        queries = [query for query in self.queries if query.time_ms >= since_ms]
        if len(queries) > most:
            older, latest = _decided(queries[:-most]), queries[-most:]
            room = most - len(_decided(latest))
            queries = older[max(len(older) - room, 0) :] + latest
        self.queries = queries
        self.checks = [check for check in self.checks if check.time_ms >= since_ms]


def run_span(thresholds: Thresholds) -> int:
    """Return the most queries that a run may span, so that its failures are a majority."""
    return 2 * thresholds.run_queries - 1


def rejected_run(queries: Sequence[RecentQuery], rules: Rules) -> list[RecentQuery]:
    """Find the rejections that are in a run. A search cannot avoid those by any disguise."""
    decided = _decided(queries)
    return _in_runs(decided, [n for n, query in enumerate(decided) if not query.accepted], rules)


def unchecked_run(queries: Sequence[RecentQuery], rules: Rules) -> list[RecentQuery]:
    """Find the unchecked queries that are in a run, so that nobody hides by being unreadable."""
    return _in_runs(queries, [n for n, query in enumerate(queries) if not query.is_checked], rules)


def broken_client(queries: Sequence[RecentQuery], rules: Rules) -> list[RecentQuery]:
    """Find a tenant's run of unchecked queries, unless a few accounts sent most of it."""
    run = unchecked_run(queries, rules)
    most_at_one = max(Counter(query.account for query in run).values(), default=0)
    return run if most_at_one * rules.thresholds.broken_client_accounts <= len(run) else []


def recent_rejections(queries: Sequence[RecentQuery], thresholds: Thresholds) -> set[int]:
    """Return the numbers of the rejected queries among the latest decisions."""
    return {q.number for q in _decided(queries)[-run_span(thresholds) :] if not q.accepted}


def next_acceptance(queries: Sequence[RecentQuery], after: RecentQuery) -> RecentQuery | None:
    return next((query for query in queries[queries.index(after) + 1 :] if query.accepted), None)


def beyond_chance(flags: int, checks: int, false_flag_rate: float, thresholds: Thresholds) -> bool:
    """Whether so many one-shot flags are more than the check's false alarms would explain.

    Customers' own false-flag rates vary around the given one, so the count is beta-binomial.
    """
    from scipy.stats import betabinom  # It is slow to load, and needed only with a speaker model.

    rate, total = min(max(false_flag_rate, 0.01), 0.99), 1 / thresholds.one_shot_correlation - 1
    at_least_so_many = betabinom.sf(flags - 1, checks, rate * total, (1 - rate) * total)
    return bool(at_least_so_many < thresholds.one_shot_odds)


def _decided(queries: Sequence[RecentQuery]) -> list[RecentQuery]:
    return [query for query in queries if query.accepted is not None]


def _in_runs(queries: Sequence[RecentQuery], failed: list[int], rules: Rules) -> list[RecentQuery]:
    """Return the failures that are in any run. `failed` holds their indices in `queries`."""
    size, span = rules.thresholds.run_queries, run_span(rules.thresholds)
    members, taken = list[int](), 0
    for n, (first, last) in enumerate(zip(failed, failed[size - 1 :], strict=False)):
        duration_ms = abs(queries[last].time_ms - queries[first].time_ms)
        if last - first < span and duration_ms <= rules.window_ms:
            members += failed[max(n, taken) : n + size]
            taken = n + size
    return [queries[n] for n in members]
