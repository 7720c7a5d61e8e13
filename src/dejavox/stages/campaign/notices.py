"""Findings that are not made of copies. Each is about an account, a client or a sound."""

from typing import ClassVar

from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.campaign.subject import Headline, Subject
from dejavox_schemas.finding import Kind, Severity


class Notice(Subject, kw_only=True):
    kind: ClassVar[Kind]

    @classmethod
    def id_for(cls, tenant: str, about: str | int) -> int:
        return hashing.number(cls.kind, tenant, about)

    def headline(self, rules: Rules) -> Headline:
        return Headline(self.kind, Severity.LOW, 0)


class PromptNotice(Notice, kw_only=True, tag=1):
    """Many callers share a sound, which is cut out of their matches."""

    kind: ClassVar[Kind] = Kind.BACKGROUND
    description: str = ""

    def reason(self, kind: Kind) -> str:
        queries = f"{self.tally.count} queries{self.tally.at_accounts}"
        return f"{queries} share {self.description}; nobody is flagged for it."


class UncheckedNotice(Notice, kw_only=True, tag=2):
    """Most queries at an account, or in a tenant, are not checked, so probing would not be seen."""

    kind: ClassVar[Kind] = Kind.UNSCORABLE
    is_tenant_wide: bool = False

    def headline(self, rules: Rules) -> Headline:
        return Headline(self.kind, Severity.MEDIUM, 0)

    def reason(self, kind: Kind) -> str:
        queries = f"{self.tally.count} queries{self.tally.at_accounts}"
        what = "could not be read or held too little speech to check"
        if self.is_tenant_wide:
            return f"{queries} {what}; that is so common that a client may be broken."
        return f"{queries}, most of its recent ones, {what}."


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
