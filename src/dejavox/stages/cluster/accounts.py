"""Keeps each account's window, and reports to the campaign stage what its rules find.

A tenant has only one campaign partition, so an honest account's queries are never sent there.
"""

from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.cluster import window as rule
from dejavox.stages.cluster.queries import Queries, number_of
from dejavox.stages.cluster.window import AccountWindow, OneShotCheck, RecentQuery
from dejavox.stages.rows import Rows
from dejavox.state.table import Table
from dejavox_schemas.internal import OneShotResult, Pattern, QueryInfo, Report


class Accounts:
    def __init__(self, table: Table, queries: Queries, rules: Rules) -> None:
        self._queries, self._rules = queries, rules
        self.windows = Rows[AccountWindow](table, "account windows", AccountWindow)
        self.tenants = Rows[list[RecentQuery]](table, "tenant windows", list[RecentQuery])
        """Each tenant's latest queries at this partition, in order of arrival."""

    def window(self, query: QueryInfo) -> AccountWindow:
        return self.windows.get(hashing.of_account(query)) or AccountWindow()

    def update(self, entry: RecentQuery, query: QueryInfo, *, must_report: bool) -> list[Report]:
        """Put a new query, or a changed decision, in its account's window and apply the rules."""
        if not query.speaker:
            return self._reports([entry] * must_report)
        window, rules = self.window(query), self._rules
        entry = window.put(entry)
        due = _mark(Pattern.UNCHECKED_RUN, rule.unchecked_run(window.queries, rules))
        due += _mark(Pattern.REJECTED_RUN, rule.rejected_run(window.queries, rules))
        if due:
            self._watch(window, max(due).time_ms)
            # An acceptance may be a break-in, and may have arrived before the run that it follows.
            due += [found for q in due if (found := rule.next_acceptance(window.queries, q))]
        if must_report or query.time_ms <= window.watched_until_ms:
            due.append(entry)
        window.trim(query.time_ms, rules)
        self.windows.put(hashing.of_account(query), window)
        return self._reports(sorted({each.number: each for each in due}.values()))

    def count_in_tenant(self, entry: RecentQuery, query: QueryInfo) -> list[Report]:
        """Look for a broken client. Healthy traffic has no row, and so costs no write."""
        key = hashing.digest(query.tenant)
        recent = self.tenants.get(key) or []
        if entry.is_checked and not recent:
            return []
        account = hashing.number(query.speaker or entry.number) >> 48
        recent.append(
            RecentQuery(entry.time_ms, 0, entry.number, entry.is_checked, account=account)
        )
        recent = recent[-rule.run_span(self._rules.thresholds) :]
        due = _mark(Pattern.BROKEN_CLIENT, rule.broken_client(recent, self._rules))
        self.tenants.put(key, None if all(each.is_checked for each in recent) else recent)
        return self._reports(due)

    def add_check(self, result: OneShotResult) -> list[Report]:
        """Count a one-shot check, and report the query if it was flagged."""
        query, is_flagged = result.query, result.outcome == "flagged"
        window = self.window(query)
        window.put_check(OneShotCheck(query.time_ms, query.audio_hash, is_flagged), self._rules)
        self.windows.put(hashing.of_account(query), window)
        if not is_flagged:
            return []
        flags, checks = sum(check.flagged for check in window.checks), len(window.checks)
        patterns = [Pattern.ONE_SHOT_FLAG]
        if rule.beyond_chance(flags, checks, result.false_flag_rate, self._rules.thresholds):
            patterns.append(Pattern.FLAGS_BEYOND_CHANCE)
        return [Report(self._queries.to_report(number_of(result.key, query), query), (*patterns,))]

    def watch(self, query: QueryInfo) -> None:
        """Report the account's later queries, because this one is a copy of another there."""
        window = self.window(query)
        self._watch(window, query.time_ms)
        self.windows.put(hashing.of_account(query), window)

    def _watch(self, window: AccountWindow, time_ms: int) -> None:
        window.watched_until_ms = max(window.watched_until_ms, time_ms + self._rules.watch_ms)

    def _reports(self, entries: list[RecentQuery]) -> list[Report]:
        return [
            Report(self._queries.to_report(entry.number, stored.query), entry.patterns)
            for entry in entries
            if (stored := self._queries.get(entry.number))
        ]


def entry_of(number: int, query: QueryInfo, *, is_checked: bool) -> RecentQuery:
    return RecentQuery(*query.order, number, is_checked, query.accepted)


def _mark(pattern: Pattern, members: list[RecentQuery]) -> list[RecentQuery]:
    """Add the pattern to the members of a run, and return those that lacked it."""
    new = [member for member in members if pattern not in member.patterns]
    for member in new:
        member.patterns += (pattern,)
    return new
