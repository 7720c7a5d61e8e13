"""Takes matches, one-shot results and ticks, and keeps campaigns and notices up to date."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.campaign import flag_rate, prompts, review
from dejavox.stages.campaign.allowed import Allowed, Entry
from dejavox.stages.campaign.audio_uses import AudioUses
from dejavox.stages.campaign.campaigns import Campaign
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger, Mark
from dejavox.stages.campaign.notices import Notice, OneShotNotice, PromptNotice, UnscorableNotice
from dejavox.stages.campaign.prompts import Prompt
from dejavox.stages.campaign.sharing import Sharing
from dejavox.stages.campaign.subject import Subject
from dejavox.stages.campaign.tally import Tally
from dejavox.stages.outputs import Output, Spared
from dejavox.state.table import Table
from dejavox_schemas.internal import Link, Match, Message, OneShotResult, QueryInfo, Tick
from dejavox_schemas.public import Verdict

# Comparing one finding with allowed audio takes milliseconds, so a tick does only a few.
_REVIEWED_PER_TICK = 8

_N = TypeVar("_N", bound=Notice)


class CampaignStage:
    def __init__(
        self, table: Table, rules: Rules, allow_list: Callable[[], tuple[Entry, ...]] = tuple
    ) -> None:
        """`allow_list` gives the entries that are in force at the moment."""
        self._table, self._rules, self._allow_list = table, rules, allow_list
        self._ledger = Ledger(table)
        self.findings = Findings(self._ledger, rules)
        self._reviewed_against: tuple[Entry, ...] = ()
        self._to_review: deque[int] = deque()
        # A review that a crash cut short is not stored, so every start begins with one.
        self._wants_review = True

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
        """Put both queries in one campaign, merging any that they are in already."""
        ledger, queries = self._ledger, (match.old, match.new)
        repeats_audio = match.link in (Link.RETRY, Link.REPLAY)
        found = ledger.campaigns_of(*queries, with_same_audio=repeats_audio)
        new_id = hashing.number(match.old.query_hash, match.new.query_hash)
        campaigns = found or [Campaign(id=new_id, tally=Tally.empty(match.old))]
        campaign, outputs = self.findings.merge(campaigns, time_ms)
        if not found:
            ledger.save(campaign)

        for query in queries:
            attempts_campaign, is_member = ledger.membership(query)
            if not is_member:
                new_attempt = attempts_campaign is None
                # Where audio is repeated, `_count_use` decides what is an attempt.
                campaign.add(query, new_attempt=new_attempt and not repeats_audio)
                campaign.one_shot_flagged |= ledger.has_mark(Mark.ONE_SHOT_FLAGGED, query)
                ledger.add_member(campaign, query, new_attempt=new_attempt)
            if repeats_audio:
                self._count_use(campaign, query, match)
        campaign.paired |= match.link is Link.PAIRED
        campaign.same_recording |= sharing is Sharing.RECORDING and not repeats_audio
        if match.new_signature:
            ledger.save_example(campaign, *review.clips_of(match))
        return outputs + self.findings.update(campaign, time_ms)

    def _count_use(self, campaign: Campaign, query: QueryInfo, match: Match) -> None:
        uses = self._ledger.audio_uses(query) or AudioUses(campaign.id)
        before = uses.attempts()
        uses.replay_matched |= match.link is Link.REPLAY
        other = match.old if query is match.new else match.new
        is_longer = len(query.block_hashes) > len(other.block_hashes)
        too_late = uses.add(
            query, extends_a_buffer=is_longer and query.audio_hash != other.audio_hash
        )
        after = uses.attempts()
        # An earlier match with an altered copy may have counted the query under its attempt id.
        before.ids.add(query.attempt_id)
        after.ids.update(too_late)
        campaign.recount(before, after)
        self._ledger.save_audio_uses(query, uses)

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
                self._wants_review |= not notice.uid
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
        outputs = self._close_explained(time_ms) + self.findings.tick(time_ms)
        unfinished = self._to_review or self.findings.any_due(time_ms)
        return [*outputs, Tick()] if unfinished else outputs

    def _close_explained(self, time_ms: int) -> list[Output]:
        """Findings are reviewed only when the allow-list changes or a prompt is learnt."""
        entries = self._allow_list()
        if self._wants_review or entries != self._reviewed_against:
            self._reviewed_against, self._wants_review = entries, False
            self._to_review = deque([*self._ledger.held, *self._ledger.open])
        outputs: list[Output] = []
        for _ in range(min(len(self._to_review), _REVIEWED_PER_TICK)):
            subject = self._ledger.subject(self._to_review.popleft())
            if subject and (because := self._explanation(subject, time_ms)):
                outputs += self.findings.close(subject, time_ms, because)
        return outputs

    def _explanation(self, subject: Subject, time_ms: int) -> str | None:
        tally, allowed = subject.tally, self._allowed(subject.tally.tenant, time_ms)
        senders = [(member.speaker, member.source) for member in tally.members]
        entry = allowed.monitor(*senders) if tally.lists_every_sender else None
        example = self._ledger.example(subject)
        if example and not entry:
            entry = review.explaining_entry(*example, allowed.audio, self._rules)
        if entry:
            return f"the allow-list entry {entry.name} explains it"
        if example and isinstance(subject, Campaign) and not subject.was_only_rejected:
            known = prompts.read(self._table, tally.tenant)
            if prompt := review.explaining_prompt(*example, known, self._rules):
                return f"it is closed because all that they share is {prompt.description}"
        return None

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
