"""A finding's life, from its first alert to its last. No other module makes an alert about a query.

A subject, which is a campaign or a notice, is in one of three states:

    none   It has no uid. There is too little to report, or nothing new since it was dismissed.
    held   It has a uid, which verdicts name, but no alert has been sent. This is for a replay that
           one late retry would explain, so that the order of arrival alone pages nobody.
    open   Its Create alert has been sent.

    From        When                                         To     Alert
    none        there is enough to report                    open   Create
    none        there is enough, but it is provisional       held
    held        it stops being provisional, or time is up    open   Create
    held        the late retry arrives                       none
    open        its kind, severity or decade changes         open   Update
    open        half a minute after any other change         open   Update, as progress
    open        a late query shows that it was only retries  none   Close, as informational
    open        an analyst dismisses it                      none   Close, with their reason
    open        it merges into an older finding              gone   Close, which names that one
    open        the window passes with no new member         gone   Close
    open, held  the allow-list or a prompt explains it       gone   Close, if it was open
    open, held  the history ends, or is to be erased         gone   Close, after a Create if held

Two things always hold. Every Create is followed by one Close, because expiry spares the rows of a
finding that is not closed (`ledger.is_pinned`). And an alert's id depends only on what it says, so
an alert that is sent again after a crash has the same id.
"""

import operator
import uuid
from typing import TypeVar

from msgspec.structs import replace

from dejavox import thresholds
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.campaign import distinct
from dejavox.stages.campaign.ledger import Ledger
from dejavox.stages.campaign.subject import Extent, Headline, Subject
from dejavox.stages.outputs import Output, Withdrawn
from dejavox_schemas.finding import Activity, Finding, Member, Severity
from dejavox_schemas.internal import Dismiss
from dejavox_schemas.public import Verdict

# This bounds a tick's work, and its record in the changelog. If more are due, the stage asks for
# another tick.
_DUE_PER_TICK = 100
# With a tick every 10 s, the SIEM hears of a change within a minute, and at most twice a minute.
_PROGRESS_AFTER_MS = 30_000
_WITHDRAWN = "This finding is withdrawn: a query that arrived late shows that these were retries."

_S = TypeVar("_S", bound=Subject)


class Findings:
    def __init__(self, ledger: Ledger, rules: Rules) -> None:
        self._ledger, self._rules = ledger, rules

    def update(self, subject: Subject, time_ms: int) -> list[Output]:
        """Save a subject that has changed, and bring its finding into line with it."""
        headline, status, outputs = subject.headline(self._rules), subject.status, list[Output]()
        if headline is None:
            if status.uid:
                outputs = self._withdraw(subject, time_ms)
        elif status.dismissed and not _has_grown(subject, headline, status.dismissed):
            subject.unflagged = []
        elif status.announced is None and subject.is_provisional:
            if not status.uid:
                status.uid = _new_uid(subject)
                self._ledger.held.start(subject.id, time_ms)
        else:
            outputs = self._announce(subject, headline, time_ms)
            self._ledger.open.start(subject.id, time_ms)
        self._ledger.save(subject)
        return outputs

    def merge(self, subjects: list[_S], time_ms: int) -> tuple[_S, list[Output]]:
        """Merge them into the one whose finding is oldest. The caller then updates that one."""
        survivor, *others = sorted(subjects, key=_by_age)
        outputs: list[Output] = []
        for other in others:
            if other.status.announced:
                closing = _alert(other, Activity.CLOSE, time_ms)
                outputs.append(replace(closing, merged_into=survivor.status.uid))
            survivor.merge(other)
            self._ledger.remove(other, merged_into=survivor)
        return survivor, outputs

    def close(self, subject: Subject, time_ms: int, because: str = "") -> list[Output]:
        self._ledger.remove(subject)
        if not subject.status.announced:
            return []
        closing = _alert(subject, Activity.CLOSE, time_ms)
        reason = f"{closing.reason.removesuffix('.')}; {because}." if because else closing.reason
        return [replace(closing, reason=reason)]

    def dismiss(self, dismissal: Dismiss, time_ms: int) -> list[Output]:
        """The subject stays, and opens a finding with a new uid if it grows."""
        subject = self._ledger.subject_of(dismissal.uid)
        if not (subject and subject.status.announced):
            return []
        closing = _alert(subject, Activity.CLOSE, time_ms)
        reason = f"Dismissed by {dismissal.by}: {dismissal.reason}"
        subject.status.dismissed = _extent(subject, subject.status.announced)
        self._end_finding(subject)
        self._ledger.save(subject)
        return [replace(closing, reason=reason, dismissed_by=dismissal.by)]

    def tick(self, time_ms: int) -> list[Output]:
        """Open the held findings whose time is up, close the quiet ones, and report progress."""
        ledger = self._ledger
        held = ledger.held.take_started_by(time_ms - thresholds.HOLD_MS, _DUE_PER_TICK)
        outputs = self._open(held, time_ms)
        quiet = ledger.open.take_started_by(time_ms - self._rules.close_after_ms, _DUE_PER_TICK)
        for subject in filter(None, map(ledger.subject, quiet)):
            outputs += self.close(subject, time_ms)
        if not ledger.open.any_started_by(time_ms - self._rules.close_after_ms):
            changed = ledger.changed.take_started_by(time_ms - _PROGRESS_AFTER_MS, _DUE_PER_TICK)
            for subject in filter(None, map(ledger.subject, changed)):
                outputs += self._report_progress(subject, time_ms)
        return outputs

    def any_due(self, time_ms: int) -> bool:
        """Whether another tick at this time would have work to do."""
        return (
            self._ledger.held.any_started_by(time_ms - thresholds.HOLD_MS)
            or self._ledger.open.any_started_by(time_ms - self._rules.close_after_ms)
            or self._ledger.changed.any_started_by(time_ms - _PROGRESS_AFTER_MS)
        )

    def open_held(self, time_ms: int) -> list[Output]:
        """Open every held finding now."""
        return self._open(dict.fromkeys(sorted(self._ledger.held), time_ms), time_ms)

    def close_all(self, time_ms: int, because: str = "") -> list[Output]:
        outputs = self.open_held(time_ms)
        for subject in filter(None, map(self._ledger.subject, sorted(self._ledger.open))):
            outputs += self.close(subject, time_ms, because)
        return outputs

    def as_they_stand(self, time_ms: int) -> list[tuple[Finding, set[str]]]:
        """Each open finding as an update would now show it, and the accounts that it has met."""
        targets = self._ledger.targets()
        return [
            (_alert(subject, Activity.UPDATE, time_ms), targets.get(subject.id, set()))
            for subject in filter(None, map(self._ledger.subject, sorted(self._ledger.open)))
        ]

    def _flag(self, subject: Subject) -> list[Output]:
        """The verdicts that have not been published."""
        members, subject.unflagged = subject.unflagged, []
        return [verdict for member in members if (verdict := self.verdict(subject, member))]

    def verdict(self, subject: Subject, member: Member) -> Verdict | None:
        """The verdict on a member, or None if the subject has no finding."""
        status = subject.status
        headline = status.uid and (status.announced or subject.headline(self._rules))
        if not headline:
            return None
        outcome, reason = subject.outcome(headline), subject.reason(headline.kind)
        sender = member.speaker or None, member.call or None
        return Verdict(member.id, outcome, status.uid, reason, *sender, subject.tally.count)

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
        status, outputs = subject.status, list[Output]()
        before, status.announced, status.dismissed = status.announced, headline, None
        if before is None:
            status.uid, status.opened_ms = status.uid or _new_uid(subject), time_ms
            self._ledger.held.cancel(subject.id)
        if headline != before:
            status.retractions += bool(before and headline.severity < before.severity)
            outputs.append(_alert(subject, Activity.UPDATE if before else Activity.CREATE, time_ms))
            _note_as_told(subject, subject.tally.members)
        # A low finding pages nobody, and a prompt's would never stop growing.
        if headline.severity > Severity.LOW and subject.id not in self._ledger.changed:
            self._ledger.changed.start(subject.id, time_ms)
        return outputs + self._flag(subject)

    def _report_progress(self, subject: Subject, time_ms: int) -> list[Output]:
        status, tally = subject.status, subject.tally
        if not status.announced or (status.told == _summary(subject) and not tally.newcomers):
            return []
        members, newcomers = tally.newcomers_and_latest, tuple(tally.newcomers)
        _note_as_told(subject, members)
        self._ledger.save(subject)
        update, alert_id = _alert(subject, Activity.UPDATE, time_ms), _uuid(status.uid, status.told)
        update = replace(update, alert_id=alert_id, members=members, newcomers=newcomers)
        return [replace(update, is_progress=True)]

    def _withdraw(self, subject: Subject, time_ms: int) -> list[Output]:
        """The campaign stays, and opens a finding with a new uid if it ever has enough again."""
        status = subject.status
        assert status.uid
        outputs: list[Output] = [Withdrawn(status.uid)]
        if status.announced:
            status.announced = status.announced._replace(severity=Severity.INFORMATIONAL)
            outputs.append(replace(_alert(subject, Activity.CLOSE, time_ms), reason=_WITHDRAWN))
            subject.unflagged = list(subject.tally.members)
        self._end_finding(subject)
        return outputs

    def _end_finding(self, subject: Subject) -> None:
        self._ledger.cancel_timers(subject)
        subject.status.uid = subject.status.announced = None
        subject.status.retractions += 1


def _alert(subject: Subject, activity: Activity, time_ms: int) -> Finding:
    tally, uid, headline = subject.tally, subject.status.uid, subject.status.announced
    assert uid
    assert headline
    return Finding(
        uid=uid,
        alert_id=_uuid(uid, activity, *headline, subject.status.retractions),
        activity=activity,
        kind=headline.kind,
        severity=headline.severity,
        reason=subject.reason(headline.kind),
        time_ms=time_ms,
        first_ms=tally.first_ms,
        last_ms=tally.last_ms,
        tenant=tally.tenant,
        count=tally.count,
        accounts=distinct.count(tally.accounts),
        sources=distinct.count(tally.sources),
        members=tally.members,
    )


def _note_as_told(subject: Subject, listed: list[Member]) -> None:
    subject.status.told = _summary(subject)
    subject.tally.newcomers = [m for m in subject.tally.newcomers if m not in listed]


def _summary(subject: Subject) -> int:
    tally = subject.tally
    return hashing.number(tally.count, tally.accounts, tally.sources, tally.members)


def _extent(subject: Subject, headline: Headline) -> Extent:
    return Extent(subject.tally.count, subject.tally.last_ms, headline.severity)


def _has_grown(subject: Subject, headline: Headline, since: Extent) -> bool:
    return any(map(operator.gt, _extent(subject, headline), since))


def _by_age(subject: Subject) -> tuple[object, ...]:
    status = subject.status
    return (
        not status.announced,
        not status.uid,
        status.opened_ms,
        subject.tally.first_ms,
        subject.id,
    )


def _new_uid(subject: Subject) -> str:
    """A notice's id comes round again after it closes, so its attempts go into the uid too."""
    return _uuid(subject.id ^ subject.status.retractions, *subject.tally.attempts[:3])


def _uuid(*fields: object) -> str:
    return str(uuid.UUID(bytes=hashing.digest(*fields, size=16), version=4))
