"""A campaign: the queries that matches have joined, and how serious they are together."""

from typing import Self

from msgspec import field
from msgspec.structs import replace

from dejavox.rules import Rules
from dejavox.stages.attempts import Attempts, Use, group_retries, split_first_attempt
from dejavox.stages.campaign.subject import Headline, Order, Subject
from dejavox.stages.campaign.tally import as_member
from dejavox.thresholds import Thresholds
from dejavox_schemas.finding import Kind, Severity
from dejavox_schemas.internal import MatchEvidence, QueryInfo


class Campaign(Subject, kw_only=True, tag=0):
    audio_hashes: list[int] = field(default_factory=list)
    """Up to `opens_at` of them, which is enough to tell probing from replays of one or two."""
    first_rejected: Order | None = None
    last_accepted: Order | None = None
    paired: bool = False
    one_shot_flagged: bool = False
    replays: int = 0
    """The number of different audios that were replayed."""
    provisional_replays: int = 0
    """Of those, the ones that a late retry could still explain."""
    same_recording: bool = False
    """Two members are one recording, though their samples differ."""
    earliest: list[Use] = field(default_factory=list)
    """The first member, and as many more as could be its retries."""
    strongest: MatchEvidence | None = None
    """The evidence of its strongest match between different samples."""
    has_copies: bool = False
    """Two members are copies of each other, at least in part, apart from any prompt."""

    def add(self, query: QueryInfo, thresholds: Thresholds, *, new_attempt: bool) -> None:
        self.tally.add(query, new_attempt=new_attempt)
        self.unflagged.append(as_member(query))
        self._keep_first([query.audio_hash], [replace(Use.of(query), weight=0)], thresholds)
        self._note_decision(query)

    def weigh(self, query: QueryInfo, weight: float) -> None:
        """Note a match of this weight, which a member is in."""
        for use in self.earliest:
            if use.query_hash == query.query_hash:
                use.weight = max(use.weight, weight)

    def add_evidence(self, evidence: MatchEvidence | None) -> None:
        known = filter(None, (self.strongest, evidence))
        self.strongest = max(known, key=lambda each: (each.strength, each.rule), default=None)

    def decide(self, query: QueryInfo) -> None:
        """Bring a member's decision up to date."""
        self.tally.decide(query)
        for use in self.earliest:
            if use.query_hash == query.query_hash:
                use.accepted = query.accepted
        if query.accepted and self.first_rejected == query.order:
            # Its own rejection has been overturned, so another member's may now be the first.
            self.first_rejected = self._first_listed_rejection
        self._note_decision(query)

    def merge(self, other: Self, thresholds: Thresholds) -> None:
        super().merge(other, thresholds)
        self._keep_first(other.audio_hashes, other.earliest, thresholds)
        self._note(other.first_rejected, other.last_accepted)
        self.same_recording |= other.same_recording
        self.add_evidence(other.strongest)
        self.has_copies |= other.has_copies
        self.paired |= other.paired
        self.one_shot_flagged |= other.one_shot_flagged
        self.replays += other.replays
        self.provisional_replays += other.provisional_replays

    def recount(self, before: Attempts, after: Attempts) -> None:
        """Replace what the uses of one audio counted for with what they count for now."""
        self.tally.recount(before.ids, after.ids)
        self.replays += after.replayed - before.replayed
        self.provisional_replays += after.provisional - before.provisional

    def headline(self, rules: Rules) -> Headline | None:
        count, thresholds = self.tally.count, rules.thresholds
        replayed = self._is_replayed(thresholds)
        only_replays = replayed and len(self.audio_hashes) < thresholds.opens_at
        is_probing = count >= rules.opens_at and not only_replays
        if is_probing and count - self._doubt >= rules.opens_at - thresholds.doubt_allowed:
            kind = Kind.PROBING
        elif replayed:
            kind = Kind.REPLAY
        elif is_probing or self._may_have_come_back(thresholds.retry_ms):
            return Headline(Kind.PROBING if is_probing else Kind.REPLAY, Severity.LOW, 1)
        else:
            return None
        if (kind is Kind.PROBING and self._broke_through) or self._replay_was_accepted(thresholds):
            severity = Severity.CRITICAL
        else:
            steps_up = (count > thresholds.confirmed_above) + self.one_shot_flagged
            severity = Severity(Severity.MEDIUM + steps_up)
        return Headline(kind, severity, max(1, len(str(count)) - 1))

    def reason(self, kind: Kind, thresholds: Thresholds) -> str:
        count, at_accounts = self.tally.count, self.tally.at_accounts
        rule = f" ({self.strongest.rule.description})" if self.strongest else ""
        if self.is_low:
            return f"{count} queries{at_accounts} are likely, but not sure, to be copies{rule}."
        if kind is Kind.REPLAY:
            uses = self._describe_uses(thresholds)
            return f"The same recording was sent {count} times{at_accounts}{rule}; {uses}."
        what = (
            "come in near-identical pairs" if self.paired else "are altered copies of one recording"
        )
        if self._broke_through:
            what += ", and the verifier accepted one after rejecting others"
        elif self._replay_was_accepted(thresholds):
            what += ", and the verifier accepted one that was replayed"
        elif self.one_shot_flagged:
            what += ", and one scored unstably under distortion"
        return f"{count} queries{at_accounts} {what}."

    def is_provisional(self, thresholds: Thresholds) -> bool:
        """Whether a retry midway between two uses could still make them one attempt."""
        return (
            len(self.audio_hashes) < thresholds.opens_at
            and self._is_replayed(thresholds)
            and self.replays == self.provisional_replays
            and not self._came_back(2 * thresholds.retry_ms)
        )

    @property
    def is_an_attack(self) -> bool:
        announced = self.status.announced
        is_probing = announced is not None and announced.kind is Kind.PROBING
        return is_probing and not self.is_low and self.first_rejected is not None

    @property
    def _doubt(self) -> float:
        """The attempts by which the count overstates the evidence, because of likely matches.

        The first query needs no match, so the least doubt is left out.
        """
        doubts = [1 - use.weight for use in self.earliest if use.weight]
        return sum(doubts) - min(doubts, default=0)

    def _is_replayed(self, thresholds: Thresholds) -> bool:
        return bool(self.replays) or self._came_back(thresholds.retry_ms)

    def _came_back(self, retry_ms: int) -> bool:
        """Whether the recording, changed or not, has surely been used in more than one attempt."""
        attempts = group_retries(self.earliest, retry_ms) if self.same_recording else []
        return sum(any(use.weight == 1 for use in uses) for uses in attempts) > 1

    def _may_have_come_back(self, retry_ms: int) -> bool:
        return self.has_copies and bool(split_first_attempt(self.earliest, retry_ms)[1])

    def _replay_was_accepted(self, thresholds: Thresholds) -> bool:
        """Whether a later attempt was accepted. The first may be the customer's own call."""
        if self.last_accepted is None or not self._is_replayed(thresholds):
            return False
        if self.last_accepted > self.earliest[-1].order:
            return True
        _, replays = split_first_attempt(self.earliest, thresholds.retry_ms)
        return any(use.accepted for use in replays)

    @property
    def _broke_through(self) -> bool:
        """Whether the verifier accepted a member after it had rejected another."""
        rejected, accepted = self.first_rejected, self.last_accepted
        return rejected is not None and accepted is not None and accepted > rejected

    @property
    def _first_listed_rejection(self) -> Order | None:
        rejected = (member for member in self.tally.members if member.accepted is False)
        return next(((member.time_ms, member.position.offset) for member in rejected), None)

    def _describe_uses(self, thresholds: Thresholds) -> str:
        """Say which use of a recording was the original, and what happened to the replays."""
        original, replays = split_first_attempt(self.earliest, thresholds.retry_ms)
        decisions = {use.accepted for use in original}
        outcome = ", which was accepted" if True in decisions else ""
        outcome = outcome or ", which was rejected" * (False in decisions)
        which = "the replay" if self.tally.count == 2 else "a replay"
        if self._replay_was_accepted(thresholds):
            then = f"the verifier accepted {which}"
        elif {use.accepted for use in replays} == {False} and self.tally.count == 2:
            then = "the verifier rejected the replay"
        else:
            then = "no replay is known to have been accepted"
        return f"the original is its first use{outcome}, and {then}"

    def _keep_first(self, audio_hashes: list[int], uses: list[Use], thresholds: Thresholds) -> None:
        self.audio_hashes = sorted({*self.audio_hashes, *audio_hashes})[: thresholds.opens_at]
        in_order = sorted([*self.earliest, *uses], key=Use.sort_key)
        self.earliest = in_order[: 1 + thresholds.max_retries]

    def _note_decision(self, query: QueryInfo) -> None:
        rejected = query.order if query.accepted is False else None
        self._note(rejected, query.order if query.accepted else None)

    def _note(self, rejected: Order | None, accepted: Order | None) -> None:
        self.first_rejected = min(filter(None, (self.first_rejected, rejected)), default=None)
        self.last_accepted = max(filter(None, (self.last_accepted, accepted)), default=None)
