"""A campaign: the queries that matches have joined, and how serious they are together."""

from typing import Self

from msgspec import field

from dejavox import thresholds
from dejavox.rules import Rules
from dejavox.stages.campaign import distinct
from dejavox.stages.campaign.audio_uses import Attempts, Use, are_all_retries
from dejavox.stages.campaign.subject import Headline, Subject
from dejavox.stages.campaign.tally import as_member
from dejavox_schemas.finding import Kind, Severity
from dejavox_schemas.internal import QueryInfo

Order = tuple[int, int]
"""As `QueryInfo.order`."""


class Campaign(Subject, kw_only=True, tag=0):
    audio_hashes: list[int] = field(default_factory=list)
    """Up to `OPENS_AT` of them, which is enough to tell probing from replays of one or two."""
    first_rejected: Order | None = None
    last_accepted: Order | None = None
    paired: bool = False
    one_shot_flagged: bool = False
    replays: int = 0
    """The number of different audios that were replayed."""
    accepted_replays: int = 0
    """Of those, the ones that the verifier accepted at any use."""
    provisional_replays: int = 0
    """Of those, the ones that a late retry could still explain."""
    same_recording: bool = False
    """Two members are one recording by their waveforms, though their samples differ."""
    earliest: list[Use] = field(default_factory=list)
    """The first member, and as many more as could be its retries."""

    def add(self, query: QueryInfo, *, new_attempt: bool) -> None:
        self.tally.add(query, new_attempt=new_attempt)
        self.unflagged.append(as_member(query))
        self._keep_earliest([Use.of(query)])
        self._note_decision(query)

    def decide(self, query: QueryInfo) -> None:
        self.tally.decide(query)
        self._note_decision(query)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._note(other.audio_hashes, other.first_rejected, other.last_accepted)
        self._keep_earliest(other.earliest)
        self.same_recording |= other.same_recording
        self.paired |= other.paired
        self.one_shot_flagged |= other.one_shot_flagged
        self.replays += other.replays
        self.accepted_replays += other.accepted_replays
        self.provisional_replays += other.provisional_replays

    def recount(self, before: Attempts, after: Attempts) -> None:
        """Replace what the uses of one audio counted for with what they count for now."""
        others = distinct.difference(self.tally.attempts, before.ids)
        self.tally.attempts = distinct.union(others, after.ids)
        self.replays += after.replayed - before.replayed
        self.accepted_replays += after.accepted - before.accepted
        self.provisional_replays += after.provisional - before.provisional

    def headline(self, rules: Rules) -> Headline | None:
        count = self.tally.count
        replayed = bool(self.replays) or self._came_back(thresholds.RETRY_MS)
        only_replays = replayed and len(self.audio_hashes) < thresholds.OPENS_AT
        if count >= rules.opens_at and not only_replays:
            kind = Kind.PROBING
        elif replayed:
            kind = Kind.REPLAY
        else:
            return None
        if self._replay_was_accepted or self._broke_through:
            severity = Severity.CRITICAL
        else:
            steps_up = (count > thresholds.CONFIRMED_ABOVE) + self.one_shot_flagged
            severity = Severity(Severity.MEDIUM + steps_up)
        return Headline(kind, severity, max(1, len(str(count)) - 1))

    def reason(self, kind: Kind) -> str:
        count, at_accounts = self.tally.count, self.tally.at_accounts
        if kind is Kind.REPLAY:
            accepted = self._replay_was_accepted or self._broke_through
            outcome = ", and the verifier accepted it" * accepted
            return f"The same recording was sent {count} times{at_accounts}{outcome}."
        what = (
            "come in near-identical pairs" if self.paired else "are altered copies of one recording"
        )
        if self._broke_through:
            what += ", and the verifier accepted one after rejecting others"
        elif self._replay_was_accepted:
            what += ", and the verifier accepted one that was replayed"
        elif self.one_shot_flagged:
            what += ", and one scored unstably under distortion"
        return f"{count} queries{at_accounts} {what}."

    @property
    def is_provisional(self) -> bool:
        """A retry midway would join two uses that are up to twice as far apart."""
        return (
            len(self.audio_hashes) < thresholds.OPENS_AT
            and (bool(self.replays) or self._came_back(thresholds.RETRY_MS))
            and self.replays == self.provisional_replays
            and not self._came_back(2 * thresholds.RETRY_MS)
        )

    @property
    def makes_its_account_suspect(self) -> bool:
        announced = self.status.announced
        return bool(announced and announced.kind is Kind.PROBING and self.first_rejected)

    @property
    def was_only_rejected(self) -> bool:
        return self.first_rejected is not None and self.last_accepted is None

    @property
    def has_hard_evidence(self) -> bool:
        """Whether it rests on more than shared sounds, so that acceptances cannot explain it."""
        return bool(self.first_rejected or self.replays or self.same_recording or self.paired)

    @property
    def _replay_was_accepted(self) -> bool:
        return bool(self.accepted_replays) or (
            self.last_accepted is not None and self._came_back(thresholds.RETRY_MS)
        )

    def _came_back(self, retry_ms: int) -> bool:
        """Whether the recording, re-encoded or not, has been used in more than one attempt."""
        return self.same_recording and not are_all_retries(self.earliest, retry_ms)

    def _keep_earliest(self, uses: list[Use]) -> None:
        self.earliest = sorted([*self.earliest, *uses])[: 1 + thresholds.MAX_RETRIES]

    @property
    def _broke_through(self) -> bool:
        """Whether the verifier accepted a member after it had rejected another."""
        rejected, accepted = self.first_rejected, self.last_accepted
        return rejected is not None and accepted is not None and accepted > rejected

    def _note_decision(self, query: QueryInfo) -> None:
        rejected = query.order if query.accepted is False else None
        self._note([query.audio_hash], rejected, query.order if query.accepted else None)

    def _note(
        self, audio_hashes: list[int], rejected: Order | None, accepted: Order | None
    ) -> None:
        self.audio_hashes = sorted({*self.audio_hashes, *audio_hashes})[: thresholds.OPENS_AT]
        self.first_rejected = min(filter(None, (self.first_rejected, rejected)), default=None)
        self.last_accepted = max(filter(None, (self.last_accepted, accepted)), default=None)
