"""What a finding is about: a `Campaign` of copies, or a `Notice` about one account or sound."""

from typing import NamedTuple

from msgspec import Struct, field

from dejavox.rules import Rules
from dejavox.stages.campaign.tally import Tally
from dejavox_schemas.finding import Kind, Severity


class Headline(NamedTuple):
    """The parts of a finding that are worth an alert when they change."""

    kind: Kind
    severity: Severity
    decade: int
    """1 up to a count of 99, 2 up to 999, and so on. Always 0 for a notice."""


class Subject(Struct, kw_only=True):
    """Queries that may have a finding. Only `findings.py` changes the fields after `tally`."""

    id: int
    tally: Tally
    unflagged: list[str] = field(default_factory=list)
    """The ids of members whose verdicts have not been published yet."""
    uid: str | None = None
    """The finding's, if there is one."""
    opened_ms: int = 0
    announced: Headline | None = None
    """As in the finding's last alert."""
    retractions: int = 0
    """How often the finding has been lowered or withdrawn. It keeps later alerts' ids new."""

    def headline(self, rules: Rules) -> Headline | None:
        """None while there is too little for a finding."""
        raise NotImplementedError

    def reason(self, kind: Kind) -> str:
        """One sentence. It holds none of a sender's text, so it is safe wherever it is shown."""
        raise NotImplementedError

    @property
    def is_provisional(self) -> bool:
        """Whether one query that has yet to arrive could show that there is nothing to report."""
        return False
