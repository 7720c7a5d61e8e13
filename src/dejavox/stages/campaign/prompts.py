"""Learns a tenant's prompts, and judges whether a match still stands without them.

A prompt is a sound that is a minor part of the clips at many accounts. It is nobody's attack. When
two accounts first share such a sound it is a candidate, and with enough accounts it is known.
"""

from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from dejavox import thresholds
from dejavox.features import signature
from dejavox.features.fbank import FRAMES_PER_SECOND
from dejavox.features.signature import Signature
from dejavox.matching import shared_audio
from dejavox.matching.local_dtw import align
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.campaign.allowed import Entry
from dejavox.state.table import Table
from dejavox_schemas.internal import Match


class Prompt(Struct, array_like=True, frozen=True):
    id: int
    signature: Signature
    accounts: list[int]
    """Hashes of the accounts that it has been heard at, up to as many as make it known."""
    heard_ms: int

    @property
    def is_known(self) -> bool:
        return len(self.accounts) >= thresholds.PROMPT_ACCOUNTS

    @property
    def description(self) -> str:
        seconds = signature.frame_count(self.signature) / FRAMES_PER_SECOND
        return f"background audio {self.id >> 32:08x}, about {seconds:.1f} s long, such as a prompt"


class Review(NamedTuple):
    stands: bool
    """The queries are copies of each other, prompts and allowed audio aside."""
    prompts: list[Prompt]
    """The prompts, known or not, that both queries hold."""
    allowed: Entry | None = None
    """Allowed audio that both hold."""


_Sound = TypeVar("_Sound", Prompt, Entry)
_decoder = msgspec.msgpack.Decoder(Prompt)


def read(table: Table, tenant: str) -> list[Prompt]:
    return [_decoder.decode(row) for _, row in sorted(table.rows(_group(tenant)).items())]


def remember(table: Table, tenant: str, heard: list[Prompt], time_ms: int) -> None:
    """Store prompts that were just heard. With too many, old candidates are forgotten first."""
    for prompt in heard:
        row = msgspec.msgpack.encode(msgspec.structs.replace(prompt, heard_ms=time_ms))
        table.put(_group(tenant), prompt.id.to_bytes(8), row)
    by_worth = sorted(read(table, tenant), key=lambda p: (not p.is_known, -p.heard_ms))
    for prompt in by_worth[thresholds.PROMPTS_KEPT :]:
        table.put(_group(tenant), prompt.id.to_bytes(8), None)


def review(match: Match, prompts: list[Prompt], allowed_audio: list[Entry], rules: Rules) -> Review:
    new, old, entries = _strip(match.new_signature, match.old_signature, allowed_audio, rules)
    allowed = entries[0] if entries else None
    if allowed and align(new, old).score < rules.match_score:
        return Review(False, [], allowed)

    new, old, heard = _strip(new, old, [prompt for prompt in prompts if prompt.is_known], rules)
    one_account = bool(match.new.speaker) and match.new.speaker == match.old.speaker
    if one_account and not heard:
        return Review(True, [])
    alignment = align(new, old)
    if heard and alignment.score < rules.match_score:
        # Being taken for a prompt must not make a recording safe to probe one account with.
        rest = max(map(signature.marked_bands, (new, old)))
        return Review(one_account and rest < thresholds.OWN_SPEECH_BANDS / 4, heard)
    queries = (match.new, match.old)
    if one_account or not shared_audio.is_minor_part(queries, new, old, alignment, rules):
        return Review(True, heard)
    candidate = _candidate(match, shared_audio.excerpt(new, alignment), prompts, rules)
    return Review(False, [*heard, candidate])


def explained_by(
    new: Signature, old: Signature, allowed_audio: list[Entry], rules: Rules
) -> Entry | None:
    """The allowed audio without which two signatures no longer match."""
    new, old, entries = _strip(new, old, allowed_audio, rules)
    return entries[0] if entries and align(new, old).score < rules.match_score else None


def _strip(
    new: Signature, old: Signature, sounds: list[_Sound], rules: Rules
) -> tuple[Signature, Signature, list[_Sound]]:
    """Both signatures without the sounds that both hold, and which sounds those are."""
    held = []
    for sound in sounds:
        stripped = [shared_audio.without(clip, sound.signature, rules) for clip in (new, old)]
        if stripped[0] != new and stripped[1] != old:
            new, old = stripped
            held.append(sound)
    return new, old, held


def _candidate(match: Match, excerpt: Signature, prompts: list[Prompt], rules: Rules) -> Prompt:
    """The prompt that the excerpt is part of, or a new one, with the match's accounts added."""
    prompt = next(
        (p for p in prompts if align(excerpt, p.signature).score >= rules.close_score),
        Prompt(hashing.number("prompt", match.new.query_hash, excerpt), excerpt, [], 0),
    )
    heard_at = {hashing.number(q.speaker or q.query_hash) for q in (match.new, match.old)}
    accounts = sorted({*prompt.accounts, *heard_at})[: thresholds.PROMPT_ACCOUNTS]
    return msgspec.structs.replace(prompt, accounts=accounts)


def _group(tenant: str) -> bytes:
    return hashing.digest("prompts", tenant)
