"""Takes matches, one-shot results and ticks, and keeps campaigns and notices up to date."""

from collections.abc import Callable
from typing import TypeVar

from dejavox.rules import Rules
from dejavox.stages.campaign import flag_rate, joining, prompts, review
from dejavox.stages.campaign.allowed import Allowed, Entry
from dejavox.stages.campaign.explanations import Explanations
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger, Mark
from dejavox.stages.campaign.notices import Notice, OneShotNotice, PromptNotice, UnscorableNotice
from dejavox.stages.campaign.prompts import Prompt
from dejavox.stages.campaign.sharing import Sharing
from dejavox.stages.campaign.tally import Tally
from dejavox.stages.outputs import Output, Spared
from dejavox.state.table import Table
from dejavox_schemas.internal import Link, Match, Message, OneShotResult, QueryInfo, Tick
from dejavox_schemas.public import Verdict

_N = TypeVar("_N", bound=Notice)


class CampaignStage:
    def __init__(
        self, table: Table, rules: Rules, allow_list: Callable[[], tuple[Entry, ...]] = tuple
    ) -> None:
        """`allow_list` gives the entries that are in force at the moment."""
        self._table, self._rules, self._allow_list = table, rules, allow_list
        self._ledger = Ledger(table)
        self.findings = Findings(self._ledger, rules)
        self._explanations = Explanations(table, self._ledger, self.findings, rules)

    def process(self, message: Message, time_ms: int) -> list[Output]:
        match message:
            case Match():
                return self._on_match(message, time_ms)
            case OneShotResult():
                return self._on_one_shot_result(message, time_ms)
            case _:
                return self._on_tick(time_ms)

    @property
    def open_findings(self) -> int:
        return len(self._ledger.open)

    def is_member(self, query: QueryInfo) -> bool:
        """Whether the query is in a campaign, which may not have a finding yet."""
        return self._ledger.membership(query).is_member

    def verdict_for(self, query: QueryInfo) -> Verdict | None:
        """The verdict on a query as things stand, or None if it is in no finding."""
        campaign_id, is_member = self._ledger.membership(query)
        campaign = self._ledger.campaign(campaign_id) if is_member else None
        verdict = self.findings.verdict(campaign, query.id) if campaign else None
        if not verdict and self._ledger.has_mark(Mark.ONE_SHOT_FLAGGED, query):
            notice = self._ledger.subject(OneShotNotice.id_for(query.tenant, query.speaker))
            return self.findings.verdict(notice, query.id) if notice else None
        return verdict

    def _on_match(self, match: Match, time_ms: int) -> list[Output]:
        queries, allowed = (match.old, match.new), self._allowed(match.new.tenant, time_ms)
        if monitor := allowed.monitor(*((query.speaker, query.source) for query in queries)):
            return self._spare(match.new, monitor)
        if match.link is Link.UNSCORABLE:
            notice = self._notice(UnscorableNotice, match.new.speaker, *queries)
            return self.findings.update(notice, time_ms)
        if match.link is Link.SIMILAR and self._adds_nothing(match):
            return []
        if not match.new_signature:
            return self._join(match, time_ms)

        known = prompts.read(self._table, match.new.tenant)
        found = review.review(match, known, allowed.audio, self._rules)
        heard = [
            prompt.heard_in(match, found.sharing, time_ms, self._rules) for prompt in found.prompts
        ]
        outputs = self._note_prompts(match, heard, known, time_ms)
        if found.sharing is not Sharing.BACKGROUND:
            return outputs + self._join(match, time_ms, found.sharing)
        if found.allowed:
            outputs += self._spare(match.new, found.allowed)
        for prompt in heard:
            for probe in prompt.probes_like(match.new):
                if self._ledger.common_campaign(match.new, probe) is None:
                    outputs += self._join(Match(Link.SIMILAR, match.new, probe), time_ms)
        return outputs

    def _adds_nothing(self, match: Match) -> bool:
        """Whether another of the query's keys has found the same.

        Until there is a finding, this key's longer excerpt may still show a replay.
        """
        campaign_id = self._ledger.common_campaign(match.old, match.new)
        return campaign_id is not None and campaign_id in self._ledger.open

    def _join(self, match: Match, time_ms: int, sharing: Sharing = Sharing.COPY) -> list[Output]:
        return joining.join(match, sharing, self._ledger, self.findings, time_ms)

    def _note_prompts(
        self, match: Match, heard: list[Prompt], before: list[Prompt], time_ms: int
    ) -> list[Output]:
        """A prompt's queries are counted from its first match, and reported once it is known."""
        outputs: list[Output] = []
        if heard:
            prompts.remember(self._table, match.new.tenant, heard, before)
        for prompt in heard:
            notice = self._notice(PromptNotice, prompt.id, match.old, match.new)
            notice.description = prompt.description
            if prompt.is_known:
                if not notice.uid:
                    self._explanations.prompt_learnt()
                self._ledger.save_example(notice, prompt.clip, prompt.clip)
                outputs += self.findings.update(notice, time_ms)
            else:
                self._ledger.save(notice)
        return outputs

    def _on_one_shot_result(self, result: OneShotResult, time_ms: int) -> list[Output]:
        query, flagged = result.query, result.outcome == "flagged"
        if monitor := self._allowed(query.tenant, time_ms).monitor((query.speaker, query.source)):
            return self._spare(query, monitor) if flagged else []
        recent = flag_rate.record(result, self._table, self._rules)
        if not flagged or self._ledger.has_mark(Mark.ONE_SHOT_FLAGGED, query):
            return []
        self._ledger.add_mark(Mark.ONE_SHOT_FLAGGED, query)
        notice = self._notice(OneShotNotice, query.speaker, query)
        notice.unflagged.append(query.id)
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

    def _allowed(self, tenant: str, time_ms: int) -> Allowed:
        return Allowed.of(self._allow_list(), tenant, time_ms)

    def _spare(self, query: QueryInfo, entry: Entry) -> list[Output]:
        if self._ledger.has_mark(Mark.SPARED, query):
            return []
        self._ledger.add_mark(Mark.SPARED, query)
        return [Spared(entry.name)]

    def _notice(self, kind: type[_N], about: str | int, *queries: QueryInfo) -> _N:
        """The notice about that account or prompt, with the queries added. It is not saved yet."""
        notice_id = kind.id_for(queries[0].tenant, about)
        notice = self._ledger.subject(notice_id)
        if not isinstance(notice, kind):
            notice = kind(id=notice_id, tally=Tally.empty(queries[0]))
        for query in queries:
            notice.tally.add(query)
        return notice
