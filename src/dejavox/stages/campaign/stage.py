"""Takes each of the campaign stage's messages to the code that handles it."""

from collections.abc import Callable

from dejavox.rules import Rules
from dejavox.stages.campaign import flag_rate, unchecked
from dejavox.stages.campaign.allowed import Allowed, Entry
from dejavox.stages.campaign.explanations import Explanations
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger, Mark
from dejavox.stages.campaign.matches import Matches
from dejavox.stages.campaign.notices import OneShotNotice
from dejavox.stages.campaign.tally import as_member
from dejavox.stages.campaign.watched_accounts import WatchedAccounts
from dejavox.stages.outputs import Output
from dejavox.state.table import Table
from dejavox_schemas.internal import (
    Decision,
    Dismiss,
    Enquiry,
    Match,
    Message,
    OneShotResult,
    QueryInfo,
    Tick,
    Unchecked,
    Watched,
)
from dejavox_schemas.public import Verdict


class CampaignStage:
    def __init__(
        self, table: Table, rules: Rules, allow_list: Callable[[], tuple[Entry, ...]] = tuple
    ) -> None:
        """`allow_list` gives the entries that are in force at the moment."""
        self._table, self._rules, self._allow_list = table, rules, allow_list
        self._ledger = Ledger(table)
        self.findings = Findings(self._ledger, rules)
        self._explanations = Explanations(table, self._ledger, self.findings, rules)
        self._matches = Matches(table, self._ledger, self.findings, self._explanations, rules)
        self._watched = WatchedAccounts(self._ledger, self.findings)

    def process(self, message: Message, time_ms: int) -> list[Output]:
        match message:
            case Match():
                return self._on_match(message, time_ms)
            case Decision(query):
                return self._matches.decide(query, self._allowed(query, time_ms), time_ms)
            case Unchecked():
                return self._on_unchecked(message, time_ms)
            case Watched():
                return self._on_watched(message, time_ms)
            case OneShotResult():
                return self._on_one_shot_result(message, time_ms)
            case Dismiss():
                return self.findings.dismiss(message, time_ms)
            case Enquiry():
                return []
            case _:
                return self._on_tick(time_ms)

    @property
    def open_findings(self) -> int:
        return len(self._ledger.open)

    def verdict_for(self, query: QueryInfo) -> Verdict | None:
        """The verdict on a query as things stand, or None if it is in no finding."""
        return (
            self._verdict_as_a_copy(query)
            or self._verdict_as_one_shot(query)
            or self._watched.verdict_for(query)
        )

    def _verdict_as_one_shot(self, query: QueryInfo) -> Verdict | None:
        if not self._ledger.has_mark(Mark.ONE_SHOT_FLAGGED, query):
            return None
        notice = self._ledger.subject(OneShotNotice.id_for(query.tenant, query.speaker))
        return self.findings.verdict(notice, as_member(query)) if notice else None

    def _verdict_as_a_copy(self, query: QueryInfo) -> Verdict | None:
        campaign_id, is_member = self._ledger.membership(query)
        campaign = self._ledger.campaign(campaign_id) if is_member else None
        return self.findings.verdict(campaign, as_member(query)) if campaign else None

    def _on_match(self, match: Match, time_ms: int) -> list[Output]:
        allowed = self._allowed(match.new, time_ms)
        if monitor := allowed.monitor(*((q.speaker, q.source) for q in (match.old, match.new))):
            return self._ledger.spare(match.new, monitor.name)
        return self._matches.add(match, allowed, time_ms)

    def _on_unchecked(self, report: Unchecked, time_ms: int) -> list[Output]:
        queries, outputs = [], list[Output]()
        for query in report.queries:
            if monitor := self._allowed(query, time_ms).monitor((query.speaker, query.source)):
                outputs += self._ledger.spare(query, monitor.name)
            else:
                queries.append(query)
        if queries:
            outputs += unchecked.report(
                queries, self._ledger, self.findings, time_ms, tenant_wide=report.is_tenant_wide
            )
        return outputs

    def _on_watched(self, watched: Watched, time_ms: int) -> list[Output]:
        allowed, outputs = self._allowed(watched.query, time_ms), list[Output]()

        def is_covered(query: QueryInfo) -> bool:
            if monitor := allowed.monitor((query.speaker, query.source)):
                outputs.extend(self._ledger.spare(query, monitor.name))
            return bool(monitor or self._verdict_as_a_copy(query))

        reported = self._watched.add(watched, time_ms, is_covered=is_covered)
        return outputs + reported

    def _on_one_shot_result(self, result: OneShotResult, time_ms: int) -> list[Output]:
        query, flagged = result.query, result.outcome == "flagged"
        if monitor := self._allowed(query, time_ms).monitor((query.speaker, query.source)):
            return self._ledger.spare(query, monitor.name) if flagged else []
        recent = flag_rate.record(result, self._table, self._rules)
        if not flagged or self._ledger.has_mark(Mark.ONE_SHOT_FLAGGED, query):
            return []
        self._ledger.add_mark(Mark.ONE_SHOT_FLAGGED, query)
        notice = self._ledger.notice(OneShotNotice, query.speaker, query)
        notice.unflagged.append(as_member(query))
        flags = sum(check.flagged for check in recent)
        notice.beyond_chance |= flag_rate.beyond_chance(flags, len(recent), result.false_flag_rate)
        outputs = self.findings.update(notice, time_ms)
        if campaign := self._ledger.campaign(self._ledger.membership(query).campaign_id):
            campaign.one_shot_flagged = True
            outputs += self.findings.update(campaign, time_ms)
        return outputs

    def _on_tick(self, time_ms: int) -> list[Output]:
        """A tick's work is bounded. If some is left, the last output is another tick."""
        outputs = self._explanations.tick(self._allow_list(), time_ms) + self.findings.tick(time_ms)
        unfinished = self._explanations.is_unfinished or self.findings.any_due(time_ms)
        return [*outputs, Tick()] if unfinished else outputs

    def _allowed(self, query: QueryInfo, time_ms: int) -> Allowed:
        return Allowed.of(self._allow_list(), query.tenant, time_ms)
