"""Puts the two queries of a match in one campaign, unless they share only a background sound."""

from msgspec.structs import replace

from dejavox.matching import evidence
from dejavox.rules import Rules
from dejavox.stages.attempts import AudioUses
from dejavox.stages.campaign.campaigns import Campaign
from dejavox.stages.campaign.classify import Sharing
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger, Mark
from dejavox.stages.campaign.prompts import Prompts
from dejavox.stages.campaign.sounds import Allowed
from dejavox.stages.campaign.tally import Tally
from dejavox.stages.outputs import Output
from dejavox.state import hashing
from dejavox_schemas.internal import Link, Match, QueryInfo


class Matches:
    def __init__(self, ledger: Ledger, findings: Findings, prompts: Prompts, rules: Rules) -> None:
        self._ledger, self._findings, self._prompts = ledger, findings, prompts
        self._thresholds = rules.thresholds

    def add(self, match: Match, allowed: Allowed, time_ms: int) -> list[Output]:
        """Classify a match, and join its queries if it is evidence of copying."""
        if match.link is Link.SIMILAR and (campaign := self._open_campaign_of_both(match)):
            # The finding cannot change, but it must not close while this match is unexplained.
            self._ledger.add_basis(campaign, match, may_be_known=True)
            self._ledger.save(campaign)
            return []
        if not match.new_signature:
            return self._join(match, Sharing.RECORDING if match.evidence else Sharing.COPY, time_ms)
        found = self._prompts.classify(match, allowed.sounds, time_ms)
        outputs = self._prompts.add_match(match, found, time_ms)
        if found.sharing is not Sharing.BACKGROUND:
            match = replace(match, evidence=found.evidence or match.evidence)
            return outputs + self._join(match, found.sharing, time_ms)
        if found.allowed:
            return outputs + self._ledger.spare(match.new, found.allowed.entry)
        return outputs + (
            self.join_probes(match.new, time_ms) if match.new.accepted is not None else []
        )

    def join_probes(self, query: QueryInfo, time_ms: int) -> list[Output]:
        """Join a query to any run of rejected ones with which it shares a supposed prompt."""
        outputs: list[Output] = []
        for probe in self._prompts.probes_like(query, time_ms):
            if self._ledger.common_campaign(query, probe) is None:
                outputs += self._join(Match(Link.SIMILAR, query, probe), Sharing.COPY, time_ms)
        return outputs

    def _open_campaign_of_both(self, match: Match) -> Campaign | None:
        """Return the campaign that both queries are in already, if its finding has paged.

        Until then, this match may still show a replay, or add to the evidence.
        """
        campaign_id = self._ledger.common_campaign(match.old, match.new)
        is_open = campaign_id is not None and campaign_id in self._ledger.open
        campaign = self._ledger.campaign(campaign_id) if is_open else None
        return campaign if campaign and not campaign.is_low else None

    def _join(self, match: Match, sharing: Sharing, time_ms: int) -> list[Output]:
        ledger, queries = self._ledger, (match.old, match.new)
        repeats_audio = match.link in (Link.RETRY, Link.REPLAY)
        found = ledger.campaigns_of(*queries, with_same_audio=repeats_audio)
        new_id = hashing.number(match.old.query_hash, match.new.query_hash)
        campaigns = found or [Campaign(id=new_id, tally=Tally.empty(match.old))]
        campaign, outputs = self._findings.merge(campaigns, time_ms)
        if not found:
            ledger.save(campaign)

        were_members = True
        for query in queries:
            attempts_campaign, is_member = ledger.membership(query)
            if not is_member:
                new_attempt, were_members = attempts_campaign is None, False
                # Where audio is repeated, `_count_use` decides what is an attempt.
                campaign.add(query, self._thresholds, new_attempt=new_attempt and not repeats_audio)
                campaign.one_shot_flagged |= ledger.has_mark(Mark.ONE_SHOT_FLAGGED, query)
                ledger.add_member(campaign, query, new_attempt=new_attempt)
            if repeats_audio:
                self._count_use(campaign, query, match)
            if match.link is not Link.RETRY:
                campaign.weigh(query, evidence.weight(match.evidence, self._thresholds))
        campaign.add_evidence(match.evidence)
        if match.is_copy_at_one_account:
            ledger.add_campaign_at_account(campaign, match.new)
        campaign.paired |= match.link is Link.PAIRED
        campaign.same_recording |= sharing is Sharing.RECORDING and not repeats_audio
        # Two accounts that share only a part have probably heard a prompt that is not yet known.
        is_copy = sharing is Sharing.RECORDING or (
            sharing is Sharing.COPY and match.is_at_one_account
        )
        campaign.has_copies |= is_copy and match.evidence is not None
        # A retry is no evidence, and each of two pairs rests on a match of its own.
        if match.link in (Link.SIMILAR, Link.REPLAY):
            ledger.add_basis(campaign, match, may_be_known=were_members)
        return outputs + self._findings.update(campaign, time_ms)

    def _count_use(self, campaign: Campaign, query: QueryInfo, match: Match) -> None:
        """Add one use of a repeated audio, and count that audio's attempts again."""
        uses = self._ledger.audio_uses(query) or AudioUses(campaign.id)
        before = uses.attempts(self._thresholds)
        uses.replay_matched |= match.link is Link.REPLAY
        other = match.old if query is match.new else match.new
        is_longer = len(query.block_hashes) > len(other.block_hashes)
        extends_a_buffer = is_longer and query.audio_hash != other.audio_hash
        too_late = uses.add(query, self._thresholds, extends_a_buffer=extends_a_buffer)
        after = uses.attempts(self._thresholds)
        # An earlier match with an altered copy may have counted the query under its attempt id.
        before.ids.add(query.attempt_id)
        after.ids.update(too_late)
        campaign.recount(before, after)
        self._ledger.save_audio_uses(query, uses)
