"""What a finding is about: a `Campaign` of copies, or a `Notice` about one account or sound.

Subjects are stored as arrays, so a field may be added only at the end, and with a default.
"""

from typing import NamedTuple, Self

from msgspec import Struct, field

from dejavox.rules import Rules
from dejavox.stages.campaign.tally import Tally
from dejavox_schemas.finding import Kind, Member, Severity
from dejavox_schemas.public import Outcome


class Headline(NamedTuple):
    """The parts of a finding that are worth an alert at once when they change."""

    kind: Kind
    severity: Severity
    decade: int
    """1 up to a count of 99, 2 up to 999, and so on. Always 0 for a notice."""


class Extent(NamedTuple):
    """How far a subject had got when it was dismissed."""

    attempts: int
    last_ms: int
    severity: Severity


class Status(Struct, array_like=True):
    """Where a subject's finding stands. Only `findings.py` changes it."""

    uid: str | None = None
    """The finding's, if there is one."""
    opened_ms: int = 0
    announced: Headline | None = None
    """As in the finding's last alert."""
    retractions: int = 0
    """How often the finding has been lowered or withdrawn. It keeps later alerts' ids new."""
    told: int = 0
    """A hash of the counts and members as they were at the last alert."""
    dismissed: Extent | None = None


class Subject(Struct, kw_only=True, array_like=True):
    """Queries that may have a finding."""

    id: int
    tally: Tally
    unflagged: list[Member] = field(default_factory=list)
    """The members whose verdicts have not been published yet."""
    status: Status = field(default_factory=Status)

    def merge(self, other: Self) -> None:
        self.tally.merge(other.tally)
        self.unflagged += other.unflagged

    def headline(self, rules: Rules) -> Headline | None:
        """None while there is too little for a finding."""
        raise NotImplementedError

    def outcome(self, headline: Headline) -> Outcome:
        """The verdict on the finding's queries."""
        return "adversarial" if headline.severity >= Severity.HIGH else "suspect"

    def reason(self, kind: Kind) -> str:
        """One sentence. It holds none of a sender's text, so it is safe wherever it is shown."""
        raise NotImplementedError

    @property
    def makes_its_account_suspect(self) -> bool:
        """Whether its open finding shows a search that an attacker could go on with in disguise."""
        return False

    @property
    def is_provisional(self) -> bool:
        """Whether one query that has yet to arrive could show that there is nothing to report."""
        return False
