"""Campaigns and notices as they are stored. Both share one row layout, which is part of the format.

Rows are arrays, so a field may be added only at the end, and with a default.
"""

import msgspec
from msgspec import Struct, field

from dejavox.stages.campaign.audio_uses import Use
from dejavox.stages.campaign.campaigns import Campaign, Order
from dejavox.stages.campaign.notices import OneShotNotice, PromptNotice, UnscorableNotice
from dejavox.stages.campaign.subject import Headline, Subject
from dejavox.stages.campaign.tally import Tally
from dejavox_schemas.finding import Kind, Member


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
    replays: int = 0
    accepted_replays: int = 0
    provisional_replays: int = 0
    same_recording: bool = False
    earliest: list[Use] = field(default_factory=list)


class _Row(Struct, array_like=True):
    id: int
    facts: _Facts
    unflagged: list[str]
    uid: str | None = None
    opened_ms: int = 0
    announced: Headline | None = None
    retractions: int = 0


_decoder = msgspec.msgpack.Decoder(_Row)
# A MessagePack integer takes at most this many bytes, and no other row is so short.
_MERGE_BYTES = 9


def encode(subject: Subject) -> bytes:
    tally = subject.tally
    counts = (tally.attempts, tally.accounts, tally.sources)
    facts = _Facts(tally.tenant, tally.first_ms, tally.last_ms, *counts, [], tally.members)
    match subject:
        case Campaign():
            facts.audio_hashes = subject.audio_hashes
            facts.first_rejected = subject.first_rejected
            facts.last_accepted = subject.last_accepted
            facts.any_replay = subject.replays > 0
            facts.any_accepted_replay = subject.accepted_replays > 0
            facts.paired = subject.paired
            facts.one_shot_flagged = subject.one_shot_flagged
            facts.replays = subject.replays
            facts.accepted_replays = subject.accepted_replays
            facts.provisional_replays = subject.provisional_replays
            facts.same_recording, facts.earliest = subject.same_recording, subject.earliest
        case PromptNotice():
            facts.notice, facts.description = subject.kind, subject.description
        case OneShotNotice():
            facts.notice, facts.beyond_chance = subject.kind, subject.beyond_chance
        case UnscorableNotice():
            facts.notice = subject.kind
    status = (subject.uid, subject.opened_ms, subject.announced, subject.retractions)
    return msgspec.msgpack.encode(_Row(subject.id, facts, subject.unflagged, *status))


def encode_merge(survivor: Campaign) -> bytes:
    """The row of a campaign that has merged into another."""
    return msgspec.msgpack.encode(survivor.id)


def decode_merge(stored: bytes) -> int | None:
    """The id of the campaign that this one merged into, or None if it has not merged."""
    return msgspec.msgpack.decode(stored, type=int) if len(stored) <= _MERGE_BYTES else None


def decode(stored: bytes) -> Subject:
    row = _decoder.decode(stored)
    facts = row.facts
    counts = (facts.attempts, facts.accounts, facts.sources)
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
                # A row may end before the counts, and then only its flags tell of replays.
                replays=facts.replays or int(facts.any_replay),
                accepted_replays=facts.accepted_replays or int(facts.any_accepted_replay),
                provisional_replays=facts.provisional_replays,
                same_recording=facts.same_recording,
                earliest=facts.earliest,
            )
        case Kind.BACKGROUND:
            subject = PromptNotice(id=row.id, tally=tally, description=facts.description)
        case Kind.ONE_SHOT:
            subject = OneShotNotice(id=row.id, tally=tally, beyond_chance=facts.beyond_chance)
        case _:
            subject = UnscorableNotice(id=row.id, tally=tally)
    subject.unflagged, subject.uid, subject.opened_ms = row.unflagged, row.uid, row.opened_ms
    subject.announced, subject.retractions = row.announced, row.retractions
    return subject
