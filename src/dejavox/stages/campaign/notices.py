"""Findings that are not made of copies. Each is about an account, a client or a sound."""

from typing import ClassVar, Self

from dejavox import thresholds
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.campaign.subject import Headline, Subject
from dejavox_schemas.finding import Kind, Member, Severity
from dejavox_schemas.internal import QueryInfo
from dejavox_schemas.public import Outcome


class Notice(Subject, kw_only=True):
    kind: ClassVar[Kind]

    @classmethod
    def id_for(cls, tenant: str, about: str | int) -> int:
        return hashing.number(cls.kind, tenant, about)

    def headline(self, rules: Rules) -> Headline | None:
        return Headline(self.kind, Severity.LOW, 0)


class PromptNotice(Notice, kw_only=True, tag=1):
    """Many callers share a sound, which is cut out of their matches."""

    kind: ClassVar[Kind] = Kind.BACKGROUND
    description: str = ""

    def reason(self, kind: Kind) -> str:
        queries = f"{self.tally.count} queries{self.tally.at_accounts}"
        return f"{queries} share {self.description}; nobody is flagged for it."


class RunNotice(Notice, kw_only=True):
    """Most of the recent queries went wrong. An acceptance that follows may be a break-in."""

    was_let_in: bool = False

    def add(self, query: QueryInfo) -> None:
        """Add a query of the run, or the acceptance that ends it."""
        self.tally.add(query)
        self.was_let_in |= bool(query.accepted)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.was_let_in |= other.was_let_in

    def is_breakthrough(self, query: QueryInfo) -> bool:
        return bool(query.accepted and not self.was_let_in and query.time_ms >= self.tally.first_ms)

    def outcome(self, headline: Headline) -> Outcome:
        """Nothing in a query's own audio is against it, and it may be the customer's."""
        return "suspect"

    @property
    def makes_its_account_suspect(self) -> bool:
        return self.status.announced is not None


class UncheckedNotice(RunNotice, kw_only=True, tag=2):
    """Most queries at an account, or in a tenant, are not checked, so probing would not be seen."""

    kind: ClassVar[Kind] = Kind.UNSCORABLE
    is_tenant_wide: bool = False

    def headline(self, rules: Rules) -> Headline:
        return Headline(self.kind, Severity.CRITICAL if self.was_let_in else Severity.MEDIUM, 0)

    def reason(self, kind: Kind) -> str:
        queries = f"{self.tally.count - self.was_let_in} queries{self.tally.at_accounts}"
        what = "could not be read or held too little speech to check"
        what += ", and then the verifier accepted one" * self.was_let_in
        if self.is_tenant_wide:
            return f"{queries} {what}; that is so common that a client may be broken."
        return f"{queries}, most of its recent ones, {what}."


class FailuresNotice(RunNotice, kw_only=True, tag=4):
    """The verifier rejects most queries at an account, as it does in any search."""

    kind: ClassVar[Kind] = Kind.FAILED_ATTEMPTS
    has_climbed: bool = False

    def add(self, query: QueryInfo) -> None:
        super().add(query)
        self.has_climbed |= self._is_a_run and _climbs(self.tally.members)

    def headline(self, rules: Rules) -> Headline | None:
        if not self._is_a_run:
            return None
        severity = Severity.HIGH if self.has_climbed else Severity.MEDIUM
        return Headline(self.kind, Severity.CRITICAL if self.was_let_in else severity, 0)

    def reason(self, kind: Kind) -> str:
        failed = f"{self.tally.count - self.was_let_in} attempts{self.tally.at_accounts}"
        climb = ", with scores that climbed" if self.has_climbed else ""
        then = ", and then accepted one" if self.was_let_in else ""
        return f"The verifier rejected {failed}, most of its recent ones{climb}{then}."

    @property
    def _is_a_run(self) -> bool:
        """Retries count once here, and copies that another finding covers do not count."""
        return self.tally.count >= thresholds.RUN_QUERIES


class OneShotNotice(Notice, kw_only=True, tag=3):
    """The one-shot check has flagged queries at an account."""

    kind: ClassVar[Kind] = Kind.ONE_SHOT
    beyond_chance: bool = False
    """The check's false alarms would not explain so many flags."""

    def headline(self, rules: Rules) -> Headline:
        return Headline(self.kind, Severity.MEDIUM if self.beyond_chance else Severity.LOW, 0)

    def reason(self, kind: Kind) -> str:
        count = self.tally.count
        queries = f"{count} {'query' if count == 1 else 'queries'}{self.tally.at_accounts}"
        odds = "more than" if self.beyond_chance else "no more than"
        return f"{queries} scored unstably under distortion, {odds} chance explains."


def _climbs(members: list[Member]) -> bool:
    """Whether the latest ten scores are higher than the earliest ten, by a rank test."""
    scores = [member.score for member in members if member.score is not None]
    early, late = scores[: len(members) // 2], scores[len(members) // 2 :]
    higher = sum(after > before for before in early for after in late)
    return higher >= thresholds.CLIMB_SHARE * (len(members) // 2) ** 2
