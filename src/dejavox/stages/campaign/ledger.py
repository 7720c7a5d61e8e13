"""The campaign stage's rows: the campaigns and notices, and which campaign each query is in."""

from collections import defaultdict
from enum import StrEnum
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from dejavox.stages import hashing
from dejavox.stages.campaign.audio_uses import AudioUses
from dejavox.stages.campaign.campaigns import Campaign
from dejavox.stages.campaign.notices import (
    FailuresNotice,
    Notice,
    OneShotNotice,
    PromptNotice,
    UncheckedNotice,
)
from dejavox.stages.campaign.review import Example
from dejavox.stages.campaign.subject import Subject
from dejavox.stages.campaign.tally import Tally
from dejavox.stages.campaign.timers import Timers
from dejavox.stages.outputs import Output, Spared
from dejavox.state.store import GROUP_BYTES, Store
from dejavox.state.table import Table
from dejavox_schemas.internal import QueryInfo

# The words that are hashed here, and the values of `Mark`, are part of the state format.
SUBJECTS = hashing.digest("campaigns")
_UIDS = hashing.digest("uids")
_MEMBERS = hashing.digest("takes")
_TARGETS = hashing.digest("targets")
_AUDIO_USES = hashing.digest("audio uses")
_OPEN = hashing.digest("open")
_HELD = hashing.digest("held")
_CHANGED = hashing.digest("changed")
EXAMPLES = hashing.digest("examples")
_MARKS = hashing.digest("marks")
_BLIND_SPOTS = hashing.digest("blind spots")
_SEARCHES = hashing.digest("searches")

_N = TypeVar("_N", bound=Notice)
_T = TypeVar("_T")


class Mark(StrEnum):
    """Something that has happened to a query, and must not be counted twice."""

    ONE_SHOT_FLAGGED = "unstable"
    AT_A_WATCHED_ACCOUNT = "watched"
    SPARED = "spared"


class Membership(NamedTuple):
    campaign_id: int | None
    """The campaign that the query's attempt is in."""
    is_member: bool
    """False if only other queries of that attempt have been added to it."""


_subject_decoder = msgspec.msgpack.Decoder(
    Campaign | PromptNotice | UncheckedNotice | OneShotNotice | FailuresNotice
)
_members_decoder = msgspec.msgpack.Decoder(tuple[int, list[int]])
# A subject that has merged is stored as the id of the other, which takes at most this many bytes.
_MERGED_BYTES = 9


def is_pinned(store: Store, key: bytes) -> bool:
    """Whether a row must outlive its expiry, because a finding cannot be closed without it.

    This asks the store and not the table, since a close that has not been committed may be lost.
    """
    group, slot = key[:GROUP_BYTES], key[GROUP_BYTES:]
    return group in (_OPEN, _HELD, _CHANGED) or (
        group == SUBJECTS and bool(store.get(_OPEN + slot) or store.get(_HELD + slot))
    )


def save(table: Table, subject: Subject) -> None:
    table.put(SUBJECTS, subject.id.to_bytes(8), msgspec.msgpack.encode(subject))
    if subject.status.uid:
        table.put(_UIDS, subject.status.uid.encode(), subject.id.to_bytes(8))


class Ledger:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.open = Timers(table, _OPEN)
        """When each open finding last grew."""
        self.held = Timers(table, _HELD)
        """When each held finding began to wait."""
        self.changed = Timers(table, _CHANGED)
        """When each open finding first changed, since progress on it was last reported."""

    def subject(self, subject_id: int) -> Subject | None:
        """Follows merges. None once it has closed or expired."""
        found = self._follow_merges(subject_id)
        subject: Subject | None = _subject_decoder.decode(found[1]) if found else None
        return subject

    def subject_of(self, uid: str) -> Subject | None:
        """The subject whose finding has that uid now."""
        stored = self._table.get(_UIDS, uid.encode())
        subject = self.subject(int.from_bytes(stored)) if stored else None
        return subject if subject and subject.status.uid == uid else None

    def campaign(self, campaign_id: int | None) -> Campaign | None:
        found = None if campaign_id is None else self.subject(campaign_id)
        return found if isinstance(found, Campaign) else None

    def notice(self, kind: type[_N], about: str | int, *queries: QueryInfo) -> _N:
        """The notice about that account or prompt, with the queries added. It is not saved yet."""
        notice_id = kind.id_for(queries[0].tenant, about)
        notice = self.subject(notice_id)
        if not isinstance(notice, kind):
            notice = kind(id=notice_id, tally=Tally.empty(queries[0]))
        for query in queries:
            notice.tally.add(query)
        return notice

    def save(self, subject: Subject) -> None:
        save(self._table, subject)

    def remove(self, subject: Subject, merged_into: Subject | None = None) -> None:
        slot = subject.id.to_bytes(8)
        self._put(SUBJECTS, slot, merged_into and merged_into.id)
        self._table.put(EXAMPLES, slot, None)
        self.cancel_timers(subject)

    def cancel_timers(self, subject: Subject) -> None:
        for timers in (self.open, self.held, self.changed):
            timers.cancel(subject.id)

    def membership(self, query: QueryInfo) -> Membership:
        campaign_id, members = self._members(query.attempt_id)
        if campaign_id is None or query.query_hash in members:
            return Membership(campaign_id, campaign_id is not None)
        return Membership(campaign_id, self._members(query.query_hash)[0] is not None)

    def common_campaign(self, a: QueryInfo, b: QueryInfo) -> int | None:
        """The id of the campaign that both are members of, if there is one."""
        membership = self.membership(b)
        is_common = membership.is_member and membership == self.membership(a)
        return membership.campaign_id if is_common else None

    def campaigns_of(self, *queries: QueryInfo, with_same_audio: bool) -> list[Campaign]:
        """The campaigns of these queries' attempts and, if asked, of other uses of their audio."""
        ids = [self._members(query.attempt_id)[0] for query in queries]
        if with_same_audio:
            ids += [uses.campaign_id for uses in map(self.audio_uses, queries) if uses]
        return [campaign for campaign in map(self.campaign, dict.fromkeys(ids)) if campaign]

    def add_member(self, campaign: Campaign, query: QueryInfo, *, new_attempt: bool) -> None:
        """An attempt's row lists its first query. Each later one has a row of its own."""
        members = [query.query_hash]
        if not new_attempt:
            self._put(_MEMBERS, query.query_hash.to_bytes(8), (campaign.id, members))
            _, members = self._members(query.attempt_id)
        self._put(_MEMBERS, query.attempt_id.to_bytes(8), (campaign.id, members))
        self.add_target(campaign, query)

    def add_target(self, subject: Subject, query: QueryInfo) -> None:
        if query.speaker:
            target = subject.id, query.speaker
            self._put(_TARGETS, hashing.digest(*target), target)

    def targets(self) -> dict[int, set[str]]:
        """The accounts of each subject's queries. This reads them all, so no stage calls it."""
        accounts = defaultdict(set)
        for row in self._table.rows(_TARGETS).values():
            subject_id, account = msgspec.msgpack.decode(row, type=tuple[int, str])
            if found := self._follow_merges(subject_id):
                accounts[found[0]].add(account)
        return accounts

    def search_at(self, query: QueryInfo) -> Subject | None:
        """The open finding about copies, or unchecked queries, that makes the account suspect."""
        subject_id = self._get(_SEARCHES, hashing.digest(query.tenant, query.speaker), int)
        subject = None if subject_id is None else self.subject(subject_id)
        return subject if subject and subject.makes_its_account_suspect else None

    def note_search(self, subject: Subject, query: QueryInfo) -> None:
        """An open finding keeps its place, or an attacker could displace it with a fresh pair."""
        slot = hashing.digest(query.tenant, query.speaker)
        if self._get(_SEARCHES, slot, int) != subject.id:
            subject = self.search_at(query) or subject
        self._put(_SEARCHES, slot, subject.id)

    def blind_spots(self, tenant: str) -> list[int]:
        """The ids of the tenant's notices about unchecked queries."""
        return self._get(_BLIND_SPOTS, hashing.digest(tenant), list[int]) or []

    def save_blind_spots(self, tenant: str, ids: list[int]) -> None:
        self._put(_BLIND_SPOTS, hashing.digest(tenant), ids)

    def audio_uses(self, query: QueryInfo) -> AudioUses | None:
        """None if the query's audio has not been repeated in any campaign that still exists."""
        uses = self._get(_AUDIO_USES, hashing.digest(query.tenant, query.audio_hash), AudioUses)
        found = uses and self._follow_merges(uses.campaign_id)
        return replace(uses, campaign_id=found[0]) if uses and found else None

    def save_audio_uses(self, query: QueryInfo, uses: AudioUses) -> None:
        self._put(_AUDIO_USES, hashing.digest(query.tenant, query.audio_hash), uses)

    def example(self, subject: Subject) -> Example | None:
        return self._get(EXAMPLES, subject.id.to_bytes(8), Example)

    def save_example(self, subject: Subject, example: Example) -> None:
        self._put(EXAMPLES, subject.id.to_bytes(8), example)

    def has_mark(self, mark: Mark, query: QueryInfo) -> bool:
        return self._table.get(_MARKS, hashing.digest(mark, query.query_hash)) is not None

    def add_mark(self, mark: Mark, query: QueryInfo) -> None:
        self._table.put(_MARKS, hashing.digest(mark, query.query_hash), b"1")

    def spare(self, query: QueryInfo, entry: str) -> list[Output]:
        """Count, once, that an entry of the allow-list kept a query out of a finding."""
        if self.has_mark(Mark.SPARED, query):
            return []
        self.add_mark(Mark.SPARED, query)
        return [Spared(entry)]

    def _follow_merges(self, subject_id: int) -> tuple[int, bytes] | None:
        """The id and the row of the subject that this one is now part of."""
        while stored := self._table.get(SUBJECTS, subject_id.to_bytes(8)):
            if len(stored) > _MERGED_BYTES:
                return subject_id, stored
            subject_id = msgspec.msgpack.decode(stored, type=int)
        return None

    def _members(self, key: int) -> tuple[int | None, list[int]]:
        """The campaign that an attempt or a query is in now, and the queries that its row lists."""
        if stored := self._table.get(_MEMBERS, key.to_bytes(8)):
            campaign_id, members = _members_decoder.decode(stored)
            if found := self._follow_merges(campaign_id):
                return found[0], members
        return None, []

    def _get(self, group: bytes, slot: bytes, kind: type[_T]) -> _T | None:
        stored = self._table.get(group, slot)
        return msgspec.msgpack.decode(stored, type=kind) if stored else None

    def _put(self, group: bytes, slot: bytes, value: object) -> None:
        self._table.put(group, slot, None if value is None else msgspec.msgpack.encode(value))
