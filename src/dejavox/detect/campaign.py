"""Stage 3: matches join queries into campaigns, whose findings open, rise and close."""

from dataclasses import dataclass, field

from dejavox.detect import background, findings, hashing
from dejavox.detect.ledger import Campaign, Ledger
from dejavox.detect.rules import Rules
from dejavox.detect.tally import Tally
from dejavox.state.table import Table
from dejavox_schemas.finding import Finding, Kind
from dejavox_schemas.internal import Link, Match, Sighting
from dejavox_schemas.public import Verdict

_CLOSED_PER_TICK = 1_000


@dataclass
class Published:
    findings: list[Finding] = field(default_factory=list)
    flagged: dict[int, Verdict] = field(default_factory=dict)
    """By member. Each query is flagged once."""


def join(match: Match, table: Table, rules: Rules) -> Published:
    """Take one match into account. A second delivery of it changes nothing."""
    ledger, out = Ledger(table), Published()
    if match.link is Link.UNSCORABLE:
        notice_id = hashing.number("unscorable", match.new.tenant, match.new.speaker)
        _notice(notice_id, Kind.UNSCORABLE, "", match, ledger, rules, out)
        return out

    campaigns, members = ledger.find(match.old, match.new)
    strangers = [seen for seen in (match.old, match.new) if seen.member not in members[seen.take]]
    if match.link is Link.RETRY and not campaigns:
        return out
    if match.link in (Link.SIMILAR, Link.RETRY) and len(campaigns) == 1 and not strangers:
        return out  # Another of the query's keys has found the same.
    if match.new_frames:
        review = background.review(match, table, rules)
        for prompt in review.prompts:
            _notice(prompt.id, Kind.BACKGROUND, prompt.name, match, ledger, rules, out)
        if not review.stands:
            return out

    campaign = _merge(campaigns, ledger, out) or Campaign(
        hashing.number(match.old.member, match.new.member), Tally.of(match.old), []
    )
    for seen in strangers:
        campaign.tally.absorb(Tally.of(seen))
        campaign.waiting.append((seen.member, seen.id))
        members[seen.take].append(seen.member)
        ledger.enrol(seen.take, campaign, members[seen.take])
    campaign.tally.paired |= match.link is Link.PAIRED
    if match.link is Link.REPLAY:
        campaign.tally.replayed = True
        campaign.tally.replay_accepted |= bool(match.new.accepted or match.old.accepted)
    _publish(campaign, ledger, rules, out)
    return out


def standing(seen: Sighting, table: Table) -> Verdict | None:
    """The verdict on a query that some match has named, or None if none has."""
    campaigns, members = Ledger(table).find(seen)
    if seen.member not in members[seen.take]:
        return None
    campaign = campaigns[0]
    return findings.verdict(campaign, seen.id) if campaign.uid else Verdict(seen.id, "clear")


def close_silent(table: Table, rules: Rules, *, everything: bool = False) -> list[Finding]:
    """Close the findings that the window has passed over in silence."""
    ledger = Ledger(table)
    # The slack lets a query at the very end of the window reach this stage first.
    cutoff_ms = table.now_ms - rules.window_ms - min(rules.grace_ms // 2, 60_000)
    due = [
        key for key, grew_ms in ledger.open_since().items() if everything or grew_ms <= cutoff_ms
    ]
    closed = []
    for campaign_id in due if everything else due[:_CLOSED_PER_TICK]:
        if campaign := ledger.campaign(campaign_id):
            closed.append(findings.close(campaign, table.now_ms))
            ledger.remove(campaign)
    return closed


def _merge(campaigns: list[Campaign], ledger: Ledger, out: Published) -> Campaign | None:
    """The older finding lives on, and the younger closes and names it."""
    if len(campaigns) < 2:
        return campaigns[0] if campaigns else None
    kept, gone = sorted(campaigns, key=lambda c: (not c.uid, c.opened_ms, c.tally.first_ms, c.id))
    if gone.uid:
        out.findings.append(findings.close(gone, ledger.table.now_ms, merged_into=kept.uid))
    kept.tally.absorb(gone.tally)
    kept.waiting += gone.waiting
    ledger.remove(gone, merged_into=kept)
    return kept


def _notice(
    notice_id: int,
    kind: Kind,
    detail: str,
    match: Match,
    ledger: Ledger,
    rules: Rules,
    out: Published,
) -> None:
    """A low finding, which flags nobody."""
    campaign = ledger.campaign(notice_id) or Campaign(notice_id, Tally.of(match.old), [])
    campaign.tally.notice, campaign.tally.detail = kind, detail
    for seen in (match.old, match.new):
        campaign.tally.absorb(Tally.of(seen))
    _publish(campaign, ledger, rules, out)


def _publish(campaign: Campaign, ledger: Ledger, rules: Rules, out: Published) -> None:
    if finding := findings.announce(campaign, rules, ledger.table.now_ms):
        out.findings.append(finding)
    if campaign.uid:
        for member, query_id in campaign.waiting:
            out.flagged[member] = findings.verdict(campaign, query_id)
        campaign.waiting = []
    ledger.save(campaign)
