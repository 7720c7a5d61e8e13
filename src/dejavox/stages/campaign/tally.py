"""How many queries a finding has, whose they are, and when they came.

Adding the same queries in any order, or more than once, gives the same tally.
"""

from msgspec import Struct, field

from dejavox.ingest.addresses import without_port
from dejavox.stages import hashing
from dejavox.stages.campaign import distinct
from dejavox.stages.campaign.distinct import Distinct
from dejavox_schemas.finding import Member
from dejavox_schemas.internal import QueryInfo

_LISTED_AT_EACH_END = 10


class Tally(Struct):
    tenant: str
    first_ms: int
    last_ms: int
    attempts: Distinct = field(default_factory=list)
    accounts: Distinct = field(default_factory=list)
    sources: Distinct = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    """The earliest ten and the latest ten."""

    @classmethod
    def empty(cls, first: QueryInfo) -> "Tally":
        return cls(first.tenant, first.time_ms, first.time_ms)

    def add(self, query: QueryInfo, *, new_attempt: bool = True) -> None:
        self.merge(
            Tally(
                tenant=query.tenant,
                first_ms=query.time_ms,
                last_ms=query.time_ms,
                attempts=[query.attempt_id] if new_attempt else [],
                accounts=[hashing.number(query.speaker)] if query.speaker else [],
                sources=[_source_hash(query.source)] if query.source else [],
                members=[
                    Member(
                        query.time_ms,
                        query.id,
                        query.speaker,
                        query.source,
                        query.position,
                        query.call,
                    )
                ],
            )
        )

    def merge(self, other: "Tally") -> None:
        self.first_ms = min(self.first_ms, other.first_ms)
        self.last_ms = max(self.last_ms, other.last_ms)
        self.attempts = distinct.union(self.attempts, other.attempts)
        self.accounts = distinct.union(self.accounts, other.accounts)
        self.sources = distinct.union(self.sources, other.sources)
        members = sorted({*self.members, *other.members}, key=_in_order)
        self.members = (
            members[:_LISTED_AT_EACH_END] + members[_LISTED_AT_EACH_END:][-_LISTED_AT_EACH_END:]
        )

    @property
    def count(self) -> int:
        """The number of attempts: a query and its retries count once."""
        return distinct.count(self.attempts)

    @property
    def lists_every_sender(self) -> bool:
        accounts = {hashing.number(member.speaker) for member in self.members}
        sources = {_source_hash(member.source) for member in self.members}
        return accounts.issuperset(self.accounts) and sources.issuperset(self.sources)

    @property
    def at_accounts(self) -> str:
        """For a reason's sentence: " at 3 accounts", or nothing if no query named one."""
        accounts = distinct.count(self.accounts)
        return f" at {accounts} account{'s' * (accounts != 1)}" if accounts else ""


def _in_order(member: Member) -> tuple[int, int, str]:
    return member.time_ms, member.position.offset, member.id


def _source_hash(source: str) -> int:
    return hashing.number(without_port(source))
