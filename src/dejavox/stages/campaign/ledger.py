"""The campaign stage's rows: the campaigns and notices, and which campaign each query is in."""

from enum import StrEnum
from typing import NamedTuple

import msgspec

from dejavox.features.clip import Clip
from dejavox.stages import hashing
from dejavox.stages.campaign import encoding
from dejavox.stages.campaign.audio_uses import AudioUses
from dejavox.stages.campaign.campaigns import Campaign
from dejavox.stages.campaign.subject import Subject
from dejavox.stages.campaign.timers import Timers
from dejavox.state.table import Store, Table
from dejavox_schemas.internal import QueryInfo

# The words that are hashed here, and the values of `Mark`, are part of the state format.
_SUBJECTS = hashing.digest("campaigns")
_MEMBERS = hashing.digest("takes")
_AUDIO_USES = hashing.digest("audio uses")
_OPEN = hashing.digest("open")
_HELD = hashing.digest("held")
_EXAMPLES = hashing.digest("examples")
_MARKS = hashing.digest("marks")


class Mark(StrEnum):
    """Something that has happened to a query, and must not be counted twice."""

    ONE_SHOT_FLAGGED = "unstable"
    SPARED = "spared"


class Membership(NamedTuple):
    campaign_id: int | None
    """The campaign that the query's attempt is in."""
    is_member: bool
    """False if only other queries of that attempt have been added to it."""


class _Example(NamedTuple):
    new_signature: bytes
    old_signature: bytes
    new_sketch: bytes = b""
    old_sketch: bytes = b""


_members_decoder = msgspec.msgpack.Decoder(tuple[int, list[int]])
_uses_decoder = msgspec.msgpack.Decoder(AudioUses)


def is_pinned(store: Store, group: bytes, slot: bytes) -> bool:
    """Whether a row must outlive its expiry, because a finding cannot be closed without it.

    This asks the store and not the table, since a close that has not been committed may be lost.
    """
    return group in (_OPEN, _HELD) or (
        group == _SUBJECTS and bool(store.get(_OPEN, slot) or store.get(_HELD, slot))
    )


class Ledger:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.open = Timers(table, _OPEN)
        """When each open finding last grew."""
        self.held = Timers(table, _HELD)
        """When each held finding began to wait."""

    def subject(self, subject_id: int) -> Subject | None:
        """Follows merges. None once it has closed or expired."""
        found = self._follow_merges(subject_id)
        return encoding.decode(found[1]) if found else None

    def campaign(self, campaign_id: int | None) -> Campaign | None:
        found = None if campaign_id is None else self.subject(campaign_id)
        return found if isinstance(found, Campaign) else None

    def save(self, subject: Subject) -> None:
        self._table.put(_SUBJECTS, subject.id.to_bytes(8), encoding.encode(subject))

    def remove(self, subject: Subject, merged_into: Campaign | None = None) -> None:
        slot = subject.id.to_bytes(8)
        self._table.put(
            _SUBJECTS, slot, encoding.encode_merge(merged_into) if merged_into else None
        )
        self._table.put(_EXAMPLES, slot, None)
        self.open.cancel(subject.id)
        self.held.cancel(subject.id)

    def membership(self, query: QueryInfo) -> Membership:
        campaign_id, members = self._members(query.attempt_id)
        if campaign_id is None or query.query_hash in members:
            return Membership(campaign_id, campaign_id is not None)
        return Membership(campaign_id, self._members(query.query_hash)[0] is not None)

    def common_campaign(self, a: QueryInfo, b: QueryInfo) -> int | None:
        """The id of the campaign that both are members of, if there is one."""
        membership = self.membership(a)
        is_common = membership.is_member and membership == self.membership(b)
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
            self._put_members(query.query_hash, campaign, members)
            _, members = self._members(query.attempt_id)
        self._put_members(query.attempt_id, campaign, members)

    def audio_uses(self, query: QueryInfo) -> AudioUses | None:
        """None if the query's audio has not been repeated in any campaign that still exists."""
        stored = self._table.get(_AUDIO_USES, hashing.digest(query.tenant, query.audio_hash))
        uses = _uses_decoder.decode(stored) if stored else None
        found = uses and self._follow_merges(uses.campaign_id)
        return msgspec.structs.replace(uses, campaign_id=found[0]) if uses and found else None

    def save_audio_uses(self, query: QueryInfo, uses: AudioUses) -> None:
        slot = hashing.digest(query.tenant, query.audio_hash)
        self._table.put(_AUDIO_USES, slot, msgspec.msgpack.encode(uses))

    def example(self, subject: Subject) -> tuple[Clip, Clip] | None:
        """The latest match's clips, by which a prompt or an entry that comes later explains it."""
        stored = self._table.get(_EXAMPLES, subject.id.to_bytes(8))
        if not stored:
            return None
        row = msgspec.msgpack.decode(stored, type=_Example)
        return Clip(row.new_signature, row.new_sketch), Clip(row.old_signature, row.old_sketch)

    def save_example(self, subject: Subject, new: Clip, old: Clip) -> None:
        row = _Example(new.signature, old.signature, new.sketch, old.sketch)
        self._table.put(_EXAMPLES, subject.id.to_bytes(8), msgspec.msgpack.encode(row))

    def has_mark(self, mark: Mark, query: QueryInfo) -> bool:
        return self._table.get(_MARKS, hashing.digest(mark, query.query_hash)) is not None

    def add_mark(self, mark: Mark, query: QueryInfo) -> None:
        self._table.put(_MARKS, hashing.digest(mark, query.query_hash), b"1")

    def _follow_merges(self, subject_id: int) -> tuple[int, bytes] | None:
        """The id and the row of the subject that this one is now part of."""
        while stored := self._table.get(_SUBJECTS, subject_id.to_bytes(8)):
            survivor_id = encoding.decode_merge(stored)
            if survivor_id is None:
                return subject_id, stored
            subject_id = survivor_id
        return None

    def _members(self, key: int) -> tuple[int | None, list[int]]:
        """The campaign that an attempt or a query is in now, and the queries that its row lists."""
        if stored := self._table.get(_MEMBERS, key.to_bytes(8)):
            campaign_id, members = _members_decoder.decode(stored)
            if found := self._follow_merges(campaign_id):
                return found[0], members
        return None, []

    def _put_members(self, key: int, campaign: Campaign, members: list[int]) -> None:
        self._table.put(_MEMBERS, key.to_bytes(8), msgspec.msgpack.encode((campaign.id, members)))
