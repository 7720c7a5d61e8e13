"""Shared prompts: audio that is a minor part of clips at many speakers is nobody's attack.

A match is stripped of the prompts that are known, and must still hold without them. If all that
two speakers then share is a minor part of both clips, that part may be a prompt not yet known.
"""

from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from dejavox.detect import hashing, signature
from dejavox.detect.allowed import Entry
from dejavox.detect.fbank import FRAMES_PER_SECOND
from dejavox.detect.rules import Rules
from dejavox.detect.screen import Alignment, align, screen
from dejavox.state.table import Table
from dejavox_schemas.internal import Match, Sighting

_SPEAKERS_TO_KNOW = 5
_PROMPTS_KEPT = 32
# A sound's edge smears over this many frames of its neighbours.
_BLUR_FRAMES = 3
# What it takes to show that the rest of a clip is speech of its own.
_OWN_BANDS, _OWN_ANCHORS = 400, 12
_UNRELATED = 0.15
_CLEAN = 0.68
_PARTS = 3


class Prompt(Struct, array_like=True):
    id: int
    frames: bytes
    speakers: list[int]
    heard_ms: int

    @property
    def known(self) -> bool:
        return len(self.speakers) >= _SPEAKERS_TO_KNOW

    @property
    def name(self) -> str:
        seconds = len(self.frames) / signature.FRAME_BYTES / FRAMES_PER_SECOND
        return f"background audio {self.id >> 32:08x}, about {seconds:.1f} s long, such as a prompt"


@dataclass(frozen=True)
class Review:
    stands: bool
    """The queries are copies of each other, prompts aside."""
    prompts: list[Prompt] = field(default_factory=list)
    """Prompts that both hold, of those that have been learnt."""
    allowed: Entry | None = None
    """Allowed audio that both hold."""


_Sound = TypeVar("_Sound", Prompt, Entry)
_decoder = msgspec.msgpack.Decoder(Prompt)


def review(match: Match, table: Table, rules: Rules, allowed_audio: list[Entry]) -> Review:
    new, old, entries = _strip(match.new_frames, match.old_frames, allowed_audio, rules)
    allowed = entries[0] if entries else None
    if allowed and align(new, old).score < rules.match_score:
        return Review(False, [], allowed)

    group = hashing.digest("prompts", match.new.tenant)
    prompts = [_decoder.decode(row) for _, row in sorted(table.rows(group).items())]
    new, old, heard = _strip(new, old, [prompt for prompt in prompts if prompt.known], rules)
    one_speaker = bool(match.new.speaker) and match.new.speaker == match.old.speaker
    if one_speaker and not heard:
        return Review(True)
    alignment = align(new, old)
    if heard and alignment.score < rules.match_score:
        # A recording does not become safe to probe one account with by being taken for a prompt.
        stands = one_speaker and max(map(signature.marked, (new, old))) < _OWN_BANDS / 4
    else:
        stands = one_speaker or not _is_minor(match, new, old, alignment, rules)
        if not stands:
            heard.append(_learn(match, _excerpt(new, alignment), prompts, rules))

    for prompt in heard:
        prompt.heard_ms = table.now_ms
        table.put(group, prompt.id.to_bytes(8), msgspec.msgpack.encode(prompt))
    for prompt in sorted(prompts, key=lambda p: (not p.known, -p.heard_ms))[_PROMPTS_KEPT:]:
        table.put(group, prompt.id.to_bytes(8), None)
    return Review(stands, [prompt for prompt in heard if prompt.known])


def explained_by(new: bytes, old: bytes, allowed_audio: list[Entry], rules: Rules) -> Entry | None:
    """The allowed audio without which two signatures no longer match."""
    new, old, entries = _strip(new, old, allowed_audio, rules)
    return entries[0] if entries and align(new, old).score < rules.match_score else None


def _strip(
    new: bytes, old: bytes, sounds: list[_Sound], rules: Rules
) -> tuple[bytes, bytes, list[_Sound]]:
    """Both signatures without the sounds that both hold, and which those are."""
    held = []
    for sound in sounds:
        stripped = [_without(frames, sound.frames, rules) for frames in (new, old)]
        if stripped[0] != new and stripped[1] != old:
            new, old = stripped
            held.append(sound)
    return new, old, held


def _without(frames: bytes, sound: bytes, rules: Rules) -> bytes:
    """Only where it is heard: half of a prompt must not hide what follows it."""
    for _ in range(_PARTS):
        ((score, _, end),) = screen(frames, [sound])
        if score < rules.close_score:
            break
        # The sound may be minutes long, so only the stretch up to the match's end is aligned.
        length = len(frames) // signature.FRAME_BYTES
        found = align(frames, signature.cut(sound, end, 4 * length))
        frames = signature.blank(
            frames, found.new[0] - _BLUR_FRAMES, found.new[-1] + 1 + _BLUR_FRAMES
        )
    return frames


def _core(alignment: Alignment) -> tuple[int, int]:
    """The steps that earn the middle 90% of the score. A path runs on through silence for free."""
    running = np.maximum.accumulate(alignment.running)
    first, last = np.searchsorted(running, [0.05 * running[-1], 0.95 * running[-1]])
    return int(first), int(last)


def _excerpt(new: bytes, alignment: Alignment) -> bytes:
    first, last = _core(alignment)
    start, stop = alignment.new[max(first - 2, 0)], alignment.new[last:][:3][-1] + 1
    return new[start * signature.FRAME_BYTES : stop * signature.FRAME_BYTES]


def _is_minor(match: Match, new: bytes, old: bytes, alignment: Alignment, rules: Rules) -> bool:
    """Whether what is shared is under half of each clip, and the rest is unrelated speech."""
    if not alignment.score or _anchor_spread(match.new, match.old) >= 0.5:
        return False
    # A room's echo matches nothing, and is up to half as much again as the speech that caused it.
    echo = 0 if alignment.agreement >= _CLEAN else signature.marked(new) / 3
    middle = sum(_core(alignment)) // 2
    shift, shared = int(alignment.new[middle] - alignment.old[middle]), 0
    for _ in range(_PARTS):
        first, last = _core(alignment)
        shared += last - first + 1
        if 2 * shared >= min(match.new.length, match.old.length):
            return False
        new, old = (
            signature.blank(frames, path[first] - _BLUR_FRAMES, path[last] + 1 + _BLUR_FRAMES)
            for frames, path in ((new, alignment.new), (old, alignment.old))
        )
        if (alignment := align(new, old)).score < rules.match_score:
            break
    for seen, rest in ((match.new, new), (match.old, old)):
        if signature.marked(rest) < max(_OWN_BANDS, echo) and len(seen.anchors) < 4 * _OWN_ANCHORS:
            return False
    # Under heavy noise a copy matches only in places, but leans the same way all along.
    a, b = signature.unpack(new)[max(shift, 0) :], signature.unpack(old)[max(-shift, 0) :]
    products = a[: len(b)] * b[: len(a)]
    return bool(products.sum() < _UNRELATED * max(int(np.count_nonzero(products)), _OWN_BANDS))


def _anchor_spread(a: Sighting, b: Sighting) -> float:
    """For clips longer than their postings: how much of one lies between keys that both have."""
    mine, theirs = np.frombuffer(a.anchors, "<u4"), np.frombuffer(b.anchors, "<u4")
    if min(len(mine), len(theirs)) < _OWN_ANCHORS:
        return 0.0
    common = np.flatnonzero(np.isin(mine, theirs))
    return float(common[-1] - common[0] + 1) / len(mine) if len(common) else 0.0


def _learn(match: Match, excerpt: bytes, prompts: list[Prompt], rules: Rules) -> Prompt:
    prompt = next((p for p in prompts if align(excerpt, p.frames).score >= rules.close_score), None)
    if prompt is None:
        prompt = Prompt(hashing.number("prompt", match.new.member, excerpt), excerpt, [], 0)
        prompts.append(prompt)
    speakers = {hashing.number(seen.speaker or seen.member) for seen in (match.new, match.old)}
    prompt.speakers = sorted({*prompt.speakers, *speakers})[:_SPEAKERS_TO_KNOW]
    return prompt
