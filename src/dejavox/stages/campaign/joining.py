"""Puts the two queries of a match in one campaign, merging any that they are in already."""

from dejavox.stages import hashing
from dejavox.stages.campaign import review
from dejavox.stages.campaign.audio_uses import AudioUses
from dejavox.stages.campaign.campaigns import Campaign
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger, Mark
from dejavox.stages.campaign.sharing import Sharing, is_one_account
from dejavox.stages.campaign.tally import Tally
from dejavox.stages.outputs import Output
from dejavox_schemas.internal import Link, Match, QueryInfo


def join(
    match: Match, sharing: Sharing, ledger: Ledger, findings: Findings, time_ms: int
) -> list[Output]:
    queries = (match.old, match.new)
    repeats_audio = match.link in (Link.RETRY, Link.REPLAY)
    found = ledger.campaigns_of(*queries, with_same_audio=repeats_audio)
    new_id = hashing.number(match.old.query_hash, match.new.query_hash)
    campaigns = found or [Campaign(id=new_id, tally=Tally.empty(match.old))]
    campaign, outputs = findings.merge(campaigns, time_ms)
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
            _count_use(campaign, query, match, ledger)
    if match.link is not Link.RETRY and is_one_account(*queries):
        ledger.note_search(campaign, match.new)
    campaign.paired |= match.link is Link.PAIRED
    campaign.same_recording |= sharing is Sharing.RECORDING and not repeats_audio
    if match.new_signature:
        ledger.save_example(campaign, review.Example.of(match))
    return outputs + findings.update(campaign, time_ms)


def decide(campaign: Campaign, query: QueryInfo, ledger: Ledger) -> None:
    """Count a member's late decision."""
    campaign.decide(query)
    if query.accepted and (uses := ledger.audio_uses(query)):
        before, uses.accepted = uses.attempts(), True
        campaign.recount(before, uses.attempts())
        ledger.save_audio_uses(query, uses)


def _count_use(campaign: Campaign, query: QueryInfo, match: Match, ledger: Ledger) -> None:
    uses = ledger.audio_uses(query) or AudioUses(campaign.id)
    before = uses.attempts()
    uses.replay_matched |= match.link is Link.REPLAY
    other = match.old if query is match.new else match.new
    is_longer = len(query.block_hashes) > len(other.block_hashes)
    too_late = uses.add(query, extends_a_buffer=is_longer and query.audio_hash != other.audio_hash)
    after = uses.attempts()
    # An earlier match with an altered copy may have counted the query under its attempt id.
    before.ids.add(query.attempt_id)
    after.ids.update(too_late)
    campaign.recount(before, after)
    ledger.save_audio_uses(query, uses)
