"""Closes the findings that an allow-list entry or a prompt, which came after them, explains."""

from collections import deque

from dejavox.rules import Rules
from dejavox.stages.campaign import prompts, review
from dejavox.stages.campaign.allowed import Allowed, Entry
from dejavox.stages.campaign.campaigns import Campaign
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger
from dejavox.stages.campaign.subject import Subject
from dejavox.stages.outputs import Output
from dejavox.state.table import Table

# Comparing one finding with allowed audio takes milliseconds, so a tick does only a few.
_CHECKED_PER_TICK = 8


class Explanations:
    """Findings are checked only after the allow-list has changed or a prompt has been learnt."""

    def __init__(self, table: Table, ledger: Ledger, findings: Findings, rules: Rules) -> None:
        self._table, self._ledger, self._findings, self._rules = table, ledger, findings, rules
        self._entries: tuple[Entry, ...] = ()
        self._unchecked: deque[int] = deque()
        # A round that a crash cut short is not stored, so every start begins with one.
        self._wants_a_round = True

    @property
    def is_unfinished(self) -> bool:
        return bool(self._unchecked)

    def prompt_learnt(self) -> None:
        self._wants_a_round = True

    def tick(self, entries: tuple[Entry, ...], time_ms: int) -> list[Output]:
        if self._wants_a_round or entries != self._entries:
            self._entries, self._wants_a_round = entries, False
            self._unchecked = deque([*self._ledger.held, *self._ledger.open])
        outputs: list[Output] = []
        for _ in range(min(len(self._unchecked), _CHECKED_PER_TICK)):
            subject = self._ledger.subject(self._unchecked.popleft())
            if subject and (because := self._explanation(subject, time_ms)):
                outputs += self._findings.close(subject, time_ms, because)
        return outputs

    def _explanation(self, subject: Subject, time_ms: int) -> str | None:
        tally, allowed = subject.tally, Allowed.of(self._entries, subject.tally.tenant, time_ms)
        senders = [(member.speaker, member.source) for member in tally.members]
        entry = allowed.monitor(*senders) if tally.lists_every_sender else None
        example = self._ledger.example(subject)
        if example and not entry:
            entry = review.explaining_entry(example, allowed.audio, self._rules)
        if entry:
            return f"the allow-list entry {entry.name} explains it"
        if example and isinstance(subject, Campaign) and not subject.was_only_rejected:
            known = prompts.read(self._table, tally.tenant)
            if prompt := review.explaining_prompt(example, known, self._rules):
                return f"it is closed because all that they share is {prompt.description}"
        return None
