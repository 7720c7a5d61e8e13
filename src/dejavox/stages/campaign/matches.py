"""Reviews each match, and gives a late decision the same weight there that an inline one has."""

from msgspec.structs import replace

from dejavox.rules import Rules
from dejavox.stages.campaign import decisions, joining, prompts, review
from dejavox.stages.campaign.allowed import Allowed
from dejavox.stages.campaign.campaigns import Campaign
from dejavox.stages.campaign.explanations import Explanations
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger
from dejavox.stages.campaign.notices import PromptNotice
from dejavox.stages.campaign.prompts import Prompt
from dejavox.stages.campaign.sharing import Sharing
from dejavox.stages.outputs import Output
from dejavox.state.table import Table
from dejavox_schemas.internal import Link, Match, QueryInfo

_ONLY_BACKGROUND = "it is closed because the verifier accepted these callers, who share a prompt"


class Matches:
    def __init__(
        self,
        table: Table,
        ledger: Ledger,
        findings: Findings,
        explanations: Explanations,
        rules: Rules,
    ) -> None:
        self._table, self._ledger, self._rules = table, ledger, rules
        self._findings, self._explanations = findings, explanations

    def add(self, match: Match, allowed: Allowed, time_ms: int) -> list[Output]:
        if match.link is Link.SIMILAR and self._adds_nothing(match):
            return []
        match = self._with_decisions(match)
        if not match.new_signature:
            return self._join(match, time_ms)

        known = prompts.read(self._table, match.new.tenant)
        found = review.review(match, known, allowed.audio, self._rules)
        are_copies = found.sharing in (Sharing.RECORDING, Sharing.COPY)
        queries = (match.old, match.new)
        heard = [
            p.heard_in(queries, time_ms, self._rules, copies=are_copies) for p in found.prompts
        ]
        outputs = self._note_prompts(match, heard, known, time_ms)
        if heard and self._rules.awaits_results:
            for query in (query for query in queries if query.accepted is None):
                decisions.add_hearings(self._table, query, {p.id: are_copies for p in heard})
        if found.sharing is not Sharing.BACKGROUND:
            return outputs + self._join(match, time_ms, found.sharing)
        if found.allowed:
            outputs += self._ledger.spare(match.new, found.allowed.name)
        return outputs + self._join_probes(match.new, heard, time_ms)

    def decide(self, query: QueryInfo, allowed: Allowed, time_ms: int) -> list[Output]:
        """The decision is kept too, because a match with that query may still be on its way."""
        outputs: list[Output] = []
        if hearings := decisions.save(self._table, query):
            known = prompts.read(self._table, query.tenant)
            heard = [
                prompt.heard_in([query], time_ms, self._rules, copies=hearings[prompt.id])
                for prompt in known
                if prompt.id in hearings
            ]
            prompts.remember(self._table, query.tenant, heard, known)
            outputs += self._join_probes(query, [p for p in heard if not hearings[p.id]], time_ms)
        campaign_id, is_member = self._ledger.membership(query)
        if not (is_member and (campaign := self._ledger.campaign(campaign_id))):
            return outputs
        if match := self._match_that_was_background(campaign, query, allowed):
            outputs += self._findings.close(campaign, time_ms, _ONLY_BACKGROUND)
            return outputs + self.add(match, allowed, time_ms)
        joining.decide(campaign, query, self._ledger)
        return outputs + self._findings.update(campaign, time_ms)

    def _match_that_was_background(
        self, campaign: Campaign, query: QueryInfo, allowed: Allowed
    ) -> Match | None:
        """The campaign's latest match, if its decisions now show that it should not count."""
        if not query.accepted or campaign.has_hard_evidence:
            return None
        example = self._ledger.example(campaign)
        match = example and example.undecided and self._with_decisions(example.undecided)
        if not (match and match.new.accepted and match.old.accepted):
            return None
        known = prompts.read(self._table, query.tenant)
        found = review.review(match, known, allowed.audio, self._rules)
        return match if found.sharing is Sharing.BACKGROUND else None

    def _with_decisions(self, match: Match) -> Match:
        if not self._rules.awaits_results:
            return match
        new, old = (decisions.decided(self._table, query) for query in (match.new, match.old))
        return replace(match, new=new, old=old)

    def _adds_nothing(self, match: Match) -> bool:
        """Whether another of the query's keys has found the same.

        Until there is a finding, this key's stretch of the query may still show a replay.
        """
        campaign_id = self._ledger.common_campaign(match.old, match.new)
        return campaign_id is not None and campaign_id in self._ledger.open

    def _join(self, match: Match, time_ms: int, sharing: Sharing = Sharing.COPY) -> list[Output]:
        return joining.join(match, sharing, self._ledger, self._findings, time_ms)

    def _join_probes(self, query: QueryInfo, heard: list[Prompt], time_ms: int) -> list[Output]:
        outputs: list[Output] = []
        for prompt in heard:
            for probe in prompt.probes_like(query):
                if self._ledger.common_campaign(query, probe) is None:
                    outputs += self._join(Match(Link.SIMILAR, query, probe), time_ms)
        return outputs

    def _note_prompts(
        self, match: Match, heard: list[Prompt], before: list[Prompt], time_ms: int
    ) -> list[Output]:
        """A prompt's queries are counted from its first match, and reported once it is known."""
        outputs: list[Output] = []
        if heard:
            prompts.remember(self._table, match.new.tenant, heard, before)
        for prompt in heard:
            notice = self._ledger.notice(PromptNotice, prompt.id, match.old, match.new)
            notice.description = prompt.description
            if prompt.is_known:
                if not notice.status.uid:
                    self._explanations.prompt_learnt()
                self._ledger.save_example(notice, review.Example(2 * [prompt.clip]))
                outputs += self._findings.update(notice, time_ms)
            else:
                self._ledger.save(notice)
        return outputs
