"""Makes every query suspect at an account where a search is being rejected.

An attacker who can see verdicts disguises a flagged query until it matches nothing. So once such an
account has a finding, passing the comparison is no longer enough to be clear.
"""

from collections.abc import Callable

from msgspec.structs import replace

from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger, Mark
from dejavox.stages.campaign.notices import FailuresNotice, RunNotice
from dejavox.stages.campaign.subject import Subject
from dejavox.stages.campaign.tally import Tally, as_member
from dejavox.stages.outputs import Output
from dejavox_schemas.internal import QueryInfo, Watched
from dejavox_schemas.public import Verdict

_PROBED = "Its account is being probed, though this query is not one of the known copies."


class WatchedAccounts:
    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        self._ledger, self._findings = ledger, findings

    def add(
        self, watched: Watched, time_ms: int, *, is_covered: Callable[[QueryInfo], bool]
    ) -> list[Output]:
        """A query is covered if it is on the allow-list, or is in a finding about copies."""
        query, outputs = watched.query, list[Output]()
        suspects = [failure for failure in watched.failures if not is_covered(failure)]
        if suspects:
            notice = self._failures(query) or FailuresNotice(
                id=FailuresNotice.id_for(query.tenant, query.speaker), tally=Tally.empty(query)
            )
            outputs += self._extend(notice, suspects, time_ms)
        if is_covered(query) or not (cause := self._cause(query)):
            return outputs
        # Only the first acceptance joins, or a customer's own calls would keep the finding open.
        if isinstance(cause, RunNotice) and cause.is_breakthrough(query):
            return outputs + self._extend(cause, [query], time_ms)
        if self._mark(query) and (verdict := self._verdict(cause, query)):
            outputs.append(verdict)
        return outputs

    def verdict_for(self, query: QueryInfo) -> Verdict | None:
        cause = self._ledger.has_mark(Mark.AT_A_WATCHED_ACCOUNT, query) and self._cause(query)
        return self._verdict(cause, query) if cause else None

    def _extend(self, notice: RunNotice, queries: list[QueryInfo], time_ms: int) -> list[Output]:
        for query in queries:
            notice.add(query)
            self._ledger.add_target(notice, query)
            if self._mark(query):
                notice.unflagged.append(as_member(query))
        return self._findings.update(notice, time_ms)

    def _mark(self, query: QueryInfo) -> bool:
        """Returns whether the query had no mark yet."""
        is_new = not self._ledger.has_mark(Mark.AT_A_WATCHED_ACCOUNT, query)
        if is_new:
            self._ledger.add_mark(Mark.AT_A_WATCHED_ACCOUNT, query)
        return is_new

    def _cause(self, query: QueryInfo) -> Subject | None:
        """The subject whose open finding makes the account's queries suspect."""
        failures = self._failures(query)
        if failures and failures.makes_its_account_suspect:
            return failures
        return self._ledger.search_at(query)

    def _failures(self, query: QueryInfo) -> FailuresNotice | None:
        notice = self._ledger.subject(FailuresNotice.id_for(query.tenant, query.speaker))
        return notice if isinstance(notice, FailuresNotice) else None

    def _verdict(self, cause: Subject, query: QueryInfo) -> Verdict | None:
        verdict = self._findings.verdict(cause, as_member(query))
        if not verdict or isinstance(cause, RunNotice):
            return verdict
        # With a count, readers of the flagged topic would take this reason for the finding's.
        return replace(verdict, verdict="suspect", reason=_PROBED, count=None)
