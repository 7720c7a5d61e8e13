"""Gives each account where the detector is blind a finding, and a broken client only one."""

from dejavox import thresholds
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger
from dejavox.stages.campaign.notices import UncheckedNotice
from dejavox.stages.campaign.tally import Tally
from dejavox.stages.outputs import Output
from dejavox_schemas.internal import QueryInfo


def report(
    queries: list[QueryInfo], ledger: Ledger, findings: Findings, time_ms: int, *, tenant_wide: bool
) -> list[Output]:
    first, is_at_one_account = queries[0], not tenant_wide
    own_id = UncheckedNotice.id_for(first.tenant, first.speaker)
    found = map(ledger.subject, [*ledger.blind_spots(first.tenant), own_id])
    notices = {notice.id: notice for notice in found if isinstance(notice, UncheckedNotice)}
    tenant_wide |= any(notice.is_tenant_wide for notice in notices.values())
    if own_id not in notices and not (tenant_wide and notices):
        notices[own_id] = UncheckedNotice(id=own_id, tally=Tally.empty(first))
    outputs: list[Output] = []
    if tenant_wide or len(notices) >= thresholds.BROKEN_CLIENT_ACCOUNTS:
        notice, outputs = findings.merge(list(notices.values()), time_ms)
        notice.is_tenant_wide, notices = True, {notice.id: notice}
    else:
        notice = notices[own_id]
    for query in queries:
        notice.tally.add(query)
        ledger.add_target(notice, query)
    if is_at_one_account:
        ledger.note_search(notice, first)
    ledger.save_blind_spots(first.tenant, list(notices))
    return outputs + findings.update(notice, time_ms)
