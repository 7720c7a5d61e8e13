"""A finding's life, from its first alert to its last. No other module makes an alert about a query.

A subject, which is a campaign or a notice, is in one of three states:

    none   It has no uid. There is too little to report.
    held   It has a uid, which verdicts name, but no alert has been sent. This is for a replay that
           one late retry would explain, so that the order of arrival alone pages nobody.
    open   Its Create alert has been sent.

    From        When                                         To     Alert
    none        there is enough to report                    open   Create
    none        there is enough, but it is provisional       held
    held        it stops being provisional, or time is up    open   Create
    held        the late retry arrives                       none
    open        its kind, severity or decade changes         open   Update
    open        a late query shows that it was only retries  none   Close, as informational
    open        it merges into an older finding              gone   Close, which names that one
    open        the window passes with no new member         gone   Close
    open, held  the allow-list or a prompt explains it       gone   Close, if it was open
    open, held  the history ends, or is to be erased         gone   Close, after a Create if held

Two things always hold. Every Create is followed by one Close, because expiry spares the rows of a
finding that is not closed (`ledger.is_pinned`). And an alert's id depends only on what it says, so
an alert that is sent again after a crash has the same id.
"""

import uuid

from dejavox import thresholds
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.campaign import distinct
from dejavox.stages.campaign.campaigns import Campaign
from dejavox.stages.campaign.ledger import Ledger
from dejavox.stages.campaign.subject import Headline, Subject
from dejavox.stages.outputs import Output, Withdrawn
from dejavox_schemas.finding import Activity, Finding, Severity
from dejavox_schemas.public import Outcome, Verdict

# This bounds a tick's work. If more are due, the stage asks for another tick.
_DUE_PER_TICK = 1_000
_WITHDRAWN = "This finding is withdrawn: a query that arrived late shows that these were retries."


class Findings:
    def __init__(self, ledger: Ledger, rules: Rules) -> None:
        self._ledger, self._rules = ledger, rules

    def update(self, subject: Subject, time_ms: int) -> list[Output]:
        """Save a subject that has changed, and bring its finding into line with it."""
        headline, outputs = subject.headline(self._rules), list[Output]()
        if headline is None:
            if subject.uid:
                outputs = self._withdraw(subject, time_ms)
        elif subject.announced is None and subject.is_provisional:
            if not subject.uid:
                subject.uid = _new_uid(subject)
                self._ledger.held.start(subject.id, time_ms)
        else:
            outputs = self._announce(subject, headline, time_ms)
            self._ledger.open.start(subject.id, time_ms)
        self._ledger.save(subject)
        return outputs

    def merge(self, campaigns: list[Campaign], time_ms: int) -> tuple[Campaign, list[Output]]:
        """Merge them into the one whose finding is oldest. The caller then updates that one."""
        survivor, *others = sorted(
            campaigns,
            key=lambda c: (not c.announced, not c.uid, c.opened_ms, c.tally.first_ms, c.id),
        )
        outputs: list[Output] = []
        for other in others:
            if other.announced:
                outputs.append(_alert(other, Activity.CLOSE, time_ms, merged_into=survivor.uid))
            survivor.merge(other)
            self._ledger.remove(other, merged_into=survivor)
        return survivor, outputs

    def close(self, subject: Subject, time_ms: int, because: str = "") -> list[Output]:
        self._ledger.remove(subject)
        if not subject.announced:
            return []
        reason = subject.reason(subject.announced.kind)
        reason = f"{reason.removesuffix('.')}; {because}." if because else reason
        return [_alert(subject, Activity.CLOSE, time_ms, reason=reason)]

    def tick(self, time_ms: int) -> list[Output]:
        """Open the held findings whose time is up, and close those that have gone quiet."""
        held = self._ledger.held.take_started_by(time_ms - thresholds.HOLD_MS, _DUE_PER_TICK)
        outputs = self._open(held, time_ms)
        quiet_since_ms = time_ms - self._rules.close_after_ms
        for subject_id in self._ledger.open.take_started_by(quiet_since_ms, _DUE_PER_TICK):
            if subject := self._ledger.subject(subject_id):
                outputs += self.close(subject, time_ms)
        return outputs

    def any_due(self, time_ms: int) -> bool:
        """Whether another tick at this time would have work to do."""
        any_held = self._ledger.held.any_started_by(time_ms - thresholds.HOLD_MS)
        return any_held or self._ledger.open.any_started_by(time_ms - self._rules.close_after_ms)

    def open_held(self, time_ms: int) -> list[Output]:
        """Open every held finding now."""
        return self._open(dict.fromkeys(sorted(self._ledger.held), time_ms), time_ms)

    def close_all(self, time_ms: int, because: str = "") -> list[Output]:
        outputs = self.open_held(time_ms)
        for subject in filter(None, map(self._ledger.subject, sorted(self._ledger.open))):
            outputs += self.close(subject, time_ms, because)
        return outputs

    def verdict(self, subject: Subject, query_id: str) -> Verdict | None:
        """The verdict on a member, or None if the subject has no finding."""
        headline = subject.uid and (subject.announced or subject.headline(self._rules))
        if not headline:
            return None
        outcome: Outcome = "adversarial" if headline.severity >= Severity.HIGH else "suspect"
        return Verdict(query_id, outcome, subject.uid, subject.reason(headline.kind))

    def _open(self, held_since_ms: dict[int, int], time_ms: int) -> list[Output]:
        """A held finding's window runs from the end of its hold, however late the tick comes."""
        outputs: list[Output] = []
        for subject_id, since_ms in held_since_ms.items():
            subject = self._ledger.subject(subject_id)
            if subject and (headline := subject.headline(self._rules)):
                outputs += self._announce(subject, headline, time_ms)
                self._ledger.open.start(subject.id, min(since_ms + thresholds.HOLD_MS, time_ms))
                self._ledger.save(subject)
        return outputs

    def _announce(self, subject: Subject, headline: Headline, time_ms: int) -> list[Output]:
        before, subject.announced, outputs = subject.announced, headline, list[Output]()
        if before is None:
            subject.uid, subject.opened_ms = subject.uid or _new_uid(subject), time_ms
            self._ledger.held.cancel(subject.id)
            outputs.append(_alert(subject, Activity.CREATE, time_ms))
        elif headline != before:
            subject.retractions += headline.severity < before.severity
            outputs.append(_alert(subject, Activity.UPDATE, time_ms))
        outputs += filter(None, (self.verdict(subject, name) for name in subject.unflagged))
        subject.unflagged = []
        return outputs

    def _withdraw(self, subject: Subject, time_ms: int) -> list[Output]:
        """The campaign stays, and opens a finding with a new uid if it ever has enough again."""
        assert subject.uid
        outputs: list[Output] = [Withdrawn(subject.uid)]
        if subject.announced:
            subject.announced = subject.announced._replace(severity=Severity.INFORMATIONAL)
            outputs.append(_alert(subject, Activity.CLOSE, time_ms, reason=_WITHDRAWN))
            subject.unflagged = [member.id for member in subject.tally.members]
        self._ledger.open.cancel(subject.id)
        self._ledger.held.cancel(subject.id)
        subject.uid = subject.announced = None
        subject.retractions += 1
        return outputs


def _alert(
    subject: Subject,
    activity: Activity,
    time_ms: int,
    *,
    reason: str = "",
    merged_into: str | None = None,
) -> Finding:
    assert subject.uid
    assert subject.announced
    tally, headline = subject.tally, subject.announced
    return Finding(
        uid=subject.uid,
        alert_id=_uuid(subject.uid, activity, *headline, subject.retractions),
        activity=activity,
        kind=headline.kind,
        severity=headline.severity,
        reason=reason or subject.reason(headline.kind),
        time_ms=time_ms,
        first_ms=tally.first_ms,
        last_ms=tally.last_ms,
        tenant=tally.tenant,
        count=tally.count,
        accounts=distinct.count(tally.accounts),
        sources=distinct.count(tally.sources),
        members=tally.members,
        merged_into=merged_into,
    )


def _new_uid(subject: Subject) -> str:
    """A notice's id comes round again after it closes, so its attempts go into the uid too."""
    return _uuid(subject.id ^ subject.retractions, *subject.tally.attempts[:3])


def _uuid(*fields: object) -> str:
    return str(uuid.UUID(bytes=hashing.digest(*fields, size=16), version=4))
