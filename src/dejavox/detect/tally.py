"""What is known about one campaign. Merging tallies in any order gives the same result."""

from msgspec import Struct

from dejavox.addresses import address
from dejavox.detect import hashing, sketch
from dejavox.detect.rules import CONFIRMED_ABOVE, Rules
from dejavox_schemas.finding import Kind, Member, Severity
from dejavox_schemas.internal import Sighting

_LISTED_AT_EACH_END = 10


class Tally(Struct, array_like=True):
    tenant: str
    first_ms: int
    last_ms: int
    takes: list[int]
    accounts: list[int]
    sources: list[int]
    """Three sketches."""
    digests: list[int]
    """Up to three, which is enough to tell probing from the replay of one or two recordings."""
    members: list[Member]
    first_rejected: tuple[int, int] | None = None
    last_accepted: tuple[int, int] | None = None
    replayed: bool = False
    replay_accepted: bool = False
    paired: bool = False
    notice: Kind | None = None
    """Set for a finding that is not made of copies."""
    detail: str = ""
    unstable: bool = False
    """FraudWhistler has flagged a member."""
    beyond_chance: bool = False
    """Of a one-shot finding: false alarms would not explain so many flags."""

    @classmethod
    def of(cls, seen: Sighting) -> "Tally":
        return cls(
            tenant=seen.tenant,
            first_ms=seen.time_ms,
            last_ms=seen.time_ms,
            takes=[seen.take],
            accounts=[hashing.number(seen.speaker)] if seen.speaker else [],
            sources=[_source_hash(seen.source)] if seen.source else [],
            digests=[seen.digest],
            members=[Member(seen.time_ms, seen.id, seen.speaker, seen.source, seen.position)],
            first_rejected=seen.order if seen.accepted is False else None,
            last_accepted=seen.order if seen.accepted else None,
        )

    def absorb(self, other: "Tally") -> None:
        self.first_ms = min(self.first_ms, other.first_ms)
        self.last_ms = max(self.last_ms, other.last_ms)
        self.takes = sketch.union(self.takes, other.takes)
        self.accounts = sketch.union(self.accounts, other.accounts)
        self.sources = sketch.union(self.sources, other.sources)
        self.digests = sorted({*self.digests, *other.digests})[:3]
        members = sorted({*self.members, *other.members}, key=_in_order)
        self.members = (
            members[:_LISTED_AT_EACH_END] + members[_LISTED_AT_EACH_END:][-_LISTED_AT_EACH_END:]
        )
        rejected = filter(None, (self.first_rejected, other.first_rejected))
        self.first_rejected = min(rejected, default=None)
        accepted = filter(None, (self.last_accepted, other.last_accepted))
        self.last_accepted = max(accepted, default=None)
        self.replayed |= other.replayed
        self.replay_accepted |= other.replay_accepted
        self.paired |= other.paired
        self.unstable |= other.unstable

    @property
    def count(self) -> int:
        return sketch.count(self.takes)

    @property
    def lists_every_sender(self) -> bool:
        accounts = {hashing.number(member.speaker) for member in self.members}
        sources = {_source_hash(member.source) for member in self.members}
        return accounts.issuperset(self.accounts) and sources.issuperset(self.sources)

    @property
    def broke_through(self) -> bool:
        """The verifier accepted a member after rejecting another."""
        rejected, accepted = self.first_rejected, self.last_accepted
        return rejected is not None and accepted is not None and accepted > rejected

    def kind(self, rules: Rules) -> Kind | None:
        """None until there is enough for a finding."""
        if self.notice:
            return self.notice
        if self.replayed and len(self.digests) < 3:
            return Kind.REPLAY
        return Kind.PROBING if self.count >= rules.opens_at else None

    @property
    def severity(self) -> Severity:
        if self.notice:
            return Severity.MEDIUM if self.beyond_chance else Severity.LOW
        if self.replay_accepted or self.broke_through:
            return Severity.CRITICAL
        return Severity(Severity.MEDIUM + (self.count > CONFIRMED_ABOVE) + self.unstable)


def _in_order(member: Member) -> tuple[int, int, str]:
    return member.time_ms, member.position.offset, member.id


def _source_hash(source: str) -> int:
    """An address is one source whatever its port."""
    return hashing.number(address(source)[0] or source)
