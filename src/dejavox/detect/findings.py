"""When a campaign is worth an alert, and what the alert says."""

import uuid

import msgspec

from dejavox.detect import hashing, sketch
from dejavox.detect.allowed import Entry
from dejavox.detect.ledger import Campaign
from dejavox.detect.rules import Rules
from dejavox.detect.tally import Tally
from dejavox_schemas.finding import Activity, Finding, Kind, Severity
from dejavox_schemas.public import Outcome, Verdict


def announce(campaign: Campaign, rules: Rules, now_ms: int) -> Finding | None:
    """Open the finding, or update it when its kind, severity or number of digits has changed."""
    tally = campaign.tally
    kind = tally.kind(rules)
    if kind is None:
        return None
    decade = 0 if tally.notice else max(1, len(str(tally.count)) - 1)
    if campaign.announced == (kind, tally.severity, decade):
        return None
    campaign.announced = (kind, tally.severity, decade)
    if campaign.uid:
        return _finding(campaign, Activity.UPDATE, now_ms)
    campaign.uid, campaign.opened_ms = _uuid(campaign.id, *tally.takes[:3]), now_ms
    return _finding(campaign, Activity.CREATE, now_ms)


def close(
    campaign: Campaign, now_ms: int, merged_into: str | None = None, allowed_by: Entry | None = None
) -> Finding:
    finding = _finding(campaign, Activity.CLOSE, now_ms)
    why = f"; the allow-list entry {allowed_by.name} explains it." if allowed_by else "."
    return msgspec.structs.replace(
        finding, reason=finding.reason[:-1] + why, merged_into=merged_into
    )


def verdict(campaign: Campaign, query_id: str) -> Verdict:
    assert campaign.announced
    kind, severity, _ = campaign.announced
    outcome: Outcome = "adversarial" if severity >= Severity.HIGH else "suspect"
    return Verdict(query_id, outcome, campaign.uid, _reason(campaign.tally, kind))


def _finding(campaign: Campaign, activity: Activity, now_ms: int) -> Finding:
    assert campaign.uid
    assert campaign.announced
    tally, (kind, severity, decade) = campaign.tally, campaign.announced
    return Finding(
        uid=campaign.uid,
        alert_id=_uuid(campaign.uid, activity, kind, severity, decade),
        activity=activity,
        kind=kind,
        severity=severity,
        reason=_reason(tally, kind),
        time_ms=now_ms,
        first_ms=tally.first_ms,
        last_ms=tally.last_ms,
        tenant=tally.tenant,
        count=tally.count,
        accounts=sketch.count(tally.accounts),
        sources=sketch.count(tally.sources),
        members=tally.members,
    )


def _reason(tally: Tally, kind: Kind) -> str:
    """One sentence. It holds none of the sender's text, so it is safe wherever it is shown."""
    accounts = sketch.count(tally.accounts)
    at = f" at {accounts} account{'s' * (accounts != 1)}" if accounts else ""
    if kind is Kind.BACKGROUND:
        return f"{tally.count} queries{at} share {tally.detail}; nobody is flagged for it."
    if kind is Kind.UNSCORABLE:
        return (
            f"{tally.count} queries{at}, most of its recent ones, hold too little speech to check."
        )
    if kind is Kind.ONE_SHOT:
        many = "query" if tally.count == 1 else "queries"
        odds = "more than" if tally.beyond_chance else "no more than"
        return f"{tally.count} {many}{at} scored unstably under distortion, {odds} chance explains."
    if kind is Kind.REPLAY:
        accepted = ", and the verifier accepted it" * (tally.replay_accepted or tally.broke_through)
        return f"The same recording was sent {tally.count} times{at}{accepted}."
    what = "come in near-identical pairs" if tally.paired else "are altered copies of one recording"
    if tally.broke_through:
        what += ", and the verifier accepted one after rejecting others"
    elif tally.replay_accepted:
        what += ", and the verifier accepted one that was replayed"
    elif tally.unstable:
        what += ", and one scored unstably under distortion"
    return f"{tally.count} queries{at} {what}."


def _uuid(*fields: object) -> str:
    return str(uuid.UUID(bytes=hashing.digest(*fields, size=16), version=4))
