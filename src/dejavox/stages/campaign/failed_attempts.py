"""Gives a finding to an account whose attempts keep failing, though no two of them are alike."""

from collections.abc import Callable

from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger, Mark
from dejavox.stages.campaign.notices import FailuresNotice
from dejavox.stages.campaign.tally import Tally, as_member
from dejavox.stages.outputs import Output
from dejavox_schemas.internal import QueryInfo, Watched


def report(
    watched: Watched,
    ledger: Ledger,
    findings: Findings,
    time_ms: int,
    *,
    is_covered: Callable[[QueryInfo], bool],
) -> list[Output]:
    """A query is covered if it is on the allow-list, or is already in a finding about copies."""
    query, outputs = watched.query, list[Output]()
    notice_id = FailuresNotice.id_for(query.tenant, query.speaker)
    notice = ledger.subject(notice_id)
    if not isinstance(notice, FailuresNotice):
        notice = FailuresNotice(id=notice_id, tally=Tally.empty(query))
    members = [failure for failure in watched.failures if not is_covered(failure)]
    # Only the first acceptance is a member, or a customer's own calls would keep the finding open.
    is_breakthrough = query.accepted and not notice.was_let_in and not is_covered(query)
    if is_breakthrough and notice.status.announced and query.time_ms >= notice.tally.first_ms:
        members.append(query)
    for member in members:
        notice.add(member)
        ledger.add_target(notice, member)
    if members or notice.status.announced:
        for suspect in filter(lambda each: not is_covered(each), [*members, query]):
            if not ledger.has_mark(Mark.AMONG_FAILURES, suspect):
                ledger.add_mark(Mark.AMONG_FAILURES, suspect)
                notice.unflagged.append(as_member(suspect))
        outputs = findings.update(notice, time_ms) if members else findings.flag(notice)
    return outputs
