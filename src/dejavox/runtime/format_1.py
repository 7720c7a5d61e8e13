"""Reads state format 1, as release 0.1.0 wrote it, and turns it into today's.

Format 1 was not sealed, had no sketches, and stored a query whole under each of its keys. Such a
row becomes a query at a home of its own, whose key's excerpt is all of its signature.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import Struct

from dejavox.features.clip import Clip
from dejavox.rules import Rules
from dejavox.stages.campaign import ledger
from dejavox.stages.campaign.campaigns import Campaign, Order
from dejavox.stages.campaign.notices import OneShotNotice, PromptNotice, UncheckedNotice
from dejavox.stages.campaign.review import Example
from dejavox.stages.campaign.subject import Headline, Status, Subject
from dejavox.stages.campaign.tally import Tally
from dejavox.stages.cluster import bucket, homes
from dejavox.stages.cluster.blind_spots import BlindSpots
from dejavox.stages.cluster.bucket import HomeEntry, KeyEntry
from dejavox.stages.cluster.homes import Homes, StoredQuery
from dejavox.stages.keys import Keys
from dejavox.state.deployment import History
from dejavox.state.rocks import RocksStore
from dejavox.state.store import GROUP_BYTES
from dejavox.state.table import Table
from dejavox_schemas.finding import Kind, Member
from dejavox_schemas.internal import (
    AnchoredKey,
    KeyKind,
    Link,
    Match,
    Message,
    OneShotResult,
    Position,
    Posting,
    QueryInfo,
    Spot,
    Tick,
    Unchecked,
)

_UNSCORABLE_LINK = 4
_STAMP_BYTES = 8


class _Posting(Struct, array_like=True, tag=0):
    key: bytes
    kind: KeyKind
    query: QueryInfo
    features: bytes


class _Match(Struct, array_like=True, tag=1):
    link: int
    new: QueryInfo
    old: QueryInfo
    new_signature: bytes = b""
    old_signature: bytes = b""


class _BucketRow(Struct, array_like=True):
    number: int
    query: QueryInfo
    features: bytes
    cluster: int
    earlier_uses: int = 0
    paired: bool = False


class _Facts(Struct, array_like=True):
    tenant: str
    first_ms: int
    last_ms: int
    attempts: list[int]
    accounts: list[int]
    sources: list[int]
    audio_hashes: list[int]
    members: list[Member]
    first_rejected: Order | None = None
    last_accepted: Order | None = None
    any_replay: bool = False
    any_accepted_replay: bool = False
    paired: bool = False
    notice: Kind | None = None
    description: str = ""
    one_shot_flagged: bool = False
    beyond_chance: bool = False


class _SubjectRow(Struct, array_like=True):
    id: int
    facts: _Facts
    unflagged: list[str]
    uid: str | None = None
    opened_ms: int = 0
    announced: Headline | None = None


_messages_decoder = msgspec.msgpack.Decoder(list[_Posting | _Match | Tick | OneShotResult])
_changelog_decoder = msgspec.msgpack.Decoder(list[tuple[bytes, bytes, bytes | None, int]])
_subject_decoder = msgspec.msgpack.Decoder(_SubjectRow | int)


def messages(record: bytes) -> list[Message]:
    """Those of a record that a worker of the earlier release sent, and none had read."""
    return [_message(each) for each in _messages_decoder.decode(record)]


def copy_database(
    old: Path, new: Path, number: int, history: History, rules: Rules, now_ms: int
) -> None:
    """Write the rows of one RocksDB folder, which is that partition's, into another."""
    with closing(RocksStore(old)) as source, closing(RocksStore(new)) as target:
        table = Table(target, rules.keep_ms, history.seal)
        migration = Migration(table, number, history.secret, rules)
        # The window was not recorded. No row was written later than now, so the last expiry shows
        # how long rows were kept at least.
        last_ms = max((expires_ms for expires_ms, *_ in _rows(source)), default=0)
        kept_ms = max(rules.keep_ms, last_ms - now_ms)
        for expires_ms, group, slot, value in _rows(source):
            table.advance_to(expires_ms - kept_ms)
            migration.write(group, slot, value)
            table.commit_all()
        table.commit_all(source.offset)


class Migration:
    """Writes rows of format 1 to a table, as today's stages would have written them."""

    def __init__(self, table: Table, partition: int, secret: bytes, rules: Rules) -> None:
        self._table, self._keys, self._is_paper = table, Keys(secret), rules.profile == "paper"
        self._homes = Homes(table, partition)
        self._blind_spots = BlindSpots(table, self._homes, rules)

    def restore(self, changelog_record: bytes, written_ms: int, offset: int) -> None:
        self._table.advance_to(written_ms)
        for group, slot, value, _ in _changelog_decoder.decode(changelog_record):
            self.write(group, slot, value)
        self._table.commit_all(offset)

    def write(self, group: bytes, slot: bytes, value: bytes | None) -> None:
        """A bucket's slots were small numbers, and all others were hashes."""
        if len(slot) == 8 and int.from_bytes(slot) < 2**32:
            bucket.delete(self._table, group, int.from_bytes(slot))
            if value:
                row = msgspec.msgpack.decode(value, type=_BucketRow)
                self._write_query(group, int.from_bytes(slot), row)
        elif value and group == ledger.SUBJECTS:
            subject = _subject_decoder.decode(value)
            if isinstance(subject, _SubjectRow):
                ledger.save(self._table, _subject(subject))
            else:  # It is the id of the campaign that this one merged into.
                self._table.put(group, slot, value)
        elif value and group == ledger.EXAMPLES:
            example = Example([Clip(s) for s in msgspec.msgpack.decode(value, type=list[bytes])])
            self._table.put(group, slot, msgspec.msgpack.encode(example))
        else:
            self._table.put(group, slot, value)

    def _write_query(self, key: bytes, slot: int, row: _BucketRow) -> None:
        query, frames = row.query, Clip(row.features).frame_count
        number = homes.number_of(key, query)
        account = self._keys.of_bucket(query.tenant, KeyKind.SPEAKER, query.speaker)
        home = key if self._is_paper or key == account else b""
        self._homes.put(number, StoredQuery(home, query, [(row.features, b"")] if frames else []))
        entry = slot, row.number, row.cluster, query.time_ms
        if not frames:
            self._blind_spots.restore(query, number, row.number)
        elif home:
            at_home = HomeEntry(*entry, number, frames, row.earlier_uses, row.paired)
            bucket.write(self._table, key, at_home)
        else:
            filed = KeyEntry(*entry, self._homes.address(number), Spot(0, 0, frames), row.features)
            bucket.write(self._table, key, filed)


def _rows(store: RocksStore) -> Iterator[tuple[int, bytes, bytes, bytes]]:
    """Each row's expiry, group, slot and value."""
    for key, stored in store.raw_rows():
        expires_ms = int.from_bytes(stored[:_STAMP_BYTES])
        yield expires_ms, key[:GROUP_BYTES], key[GROUP_BYTES:], stored[_STAMP_BYTES:]


def _message(old: _Posting | _Match | Tick | OneShotResult) -> Message:
    match old:
        case _Posting(key, kind, query, features):
            views = [(features, b"")] if features else []
            # Only the `paper` profile filed whole clips of floats, which are far longer.
            if kind is KeyKind.SPEAKER or Clip(features).frame_count > query.frame_count:
                return Posting(key, kind, query, views)
            anchored = AnchoredKey(key, kind, Spot(0, 0, Clip(features).frame_count))
            return Posting(key, KeyKind.QUERY, query, views, [anchored])
        case _Match(link, new, earlier) if link == _UNSCORABLE_LINK:
            return Unchecked([new, earlier])
        case _Match():
            return Match(Link(old.link), old.new, old.old, old.new_signature, old.old_signature)
        case _:
            return old


def _subject(row: _SubjectRow) -> Subject:
    facts = row.facts
    counts = facts.attempts, facts.accounts, facts.sources
    tally = Tally(facts.tenant, facts.first_ms, facts.last_ms, *counts, facts.members)
    subject: Subject
    match facts.notice:
        case None:
            subject = Campaign(
                id=row.id,
                tally=tally,
                audio_hashes=facts.audio_hashes,
                first_rejected=facts.first_rejected,
                last_accepted=facts.last_accepted,
                paired=facts.paired,
                one_shot_flagged=facts.one_shot_flagged,
                replays=int(facts.any_replay),
                accepted_replays=int(facts.any_accepted_replay),
            )
        case Kind.BACKGROUND:
            subject = PromptNotice(id=row.id, tally=tally, description=facts.description)
        case Kind.ONE_SHOT:
            subject = OneShotNotice(id=row.id, tally=tally, beyond_chance=facts.beyond_chance)
        case _:
            subject = UncheckedNotice(id=row.id, tally=tally)
    listed = {member.id: member for member in facts.members}
    subject.unflagged = [
        listed.get(name) or Member(facts.last_ms, name, "", "", Position(""))
        for name in row.unflagged
    ]
    subject.status = Status(row.uid, row.opened_ms, row.announced)
    return subject
