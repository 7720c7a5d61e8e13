"""Cuts allowed audio and known prompts out of a match, and judges what is left."""

from typing import NamedTuple, TypeVar

from dejavox import thresholds
from dejavox.features.clip import Clip
from dejavox.matching import shared_audio
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.stages.campaign import sharing
from dejavox.stages.campaign.allowed import Entry
from dejavox.stages.campaign.prompts import Prompt
from dejavox.stages.campaign.sharing import Sharing, Side
from dejavox_schemas.internal import Link, Match, QueryInfo

_Sound = TypeVar("_Sound", Prompt, Entry)


class Review(NamedTuple):
    sharing: Sharing
    prompts: list[Prompt]
    """The prompts, known or not, that both queries hold."""
    allowed: Entry | None = None
    """The allowed audio without which they do not match."""


class Example(NamedTuple):
    """A subject's latest match, by which a prompt, an entry or a decision may explain it later."""

    clips: list[Clip]
    queries: tuple[QueryInfo, QueryInfo] | None = None
    """The new query and the old, if either had no decision."""

    @classmethod
    def of(cls, match: Match) -> "Example":
        is_decided = None not in (match.new.accepted, match.old.accepted)
        return cls([*_clips_of(match)], None if is_decided else (match.new, match.old))

    @property
    def undecided(self) -> Match | None:
        new, old = self.clips
        features = new.signature, old.signature, new.sketch, old.sketch
        return Match(Link.SIMILAR, *self.queries, *features) if self.queries else None


def _clips_of(match: Match) -> tuple[Clip, Clip]:
    return Clip(match.new_signature, match.new_sketch), Clip(match.old_signature, match.old_sketch)


def review(match: Match, prompts: list[Prompt], allowed_audio: list[Entry], rules: Rules) -> Review:
    new, old, entries = _strip(*_clips_of(match), allowed_audio, rules)
    if entries and not _still_match(new, old, rules):
        return Review(Sharing.BACKGROUND, [], entries[0])

    new, old, heard = _strip(new, old, [prompt for prompt in prompts if prompt.is_known], rules)
    shared = shared_audio.overlap(new, old)
    if heard and not shared.reaches(rules.match_score):
        # Being taken for a prompt must not make a recording safe to probe one account with.
        is_probe = (
            sharing.is_one_account(match.new, match.old)
            and max(len(match.new.channel_keys), len(match.old.channel_keys)) < 2
            and _hold_no_speech(new, old)
        )
        return Review(Sharing.COPY if is_probe else Sharing.BACKGROUND, heard)

    found = Sharing.BACKGROUND
    # The same samples share their voice too, however little of the clip that is.
    is_same = match.new.audio_hash == match.old.audio_hash
    in_voices = (new, old, shared) if is_same else shared_audio.past_noises(new, old, shared, rules)
    if in_voices:
        new, old, shared = in_voices
        found = sharing.judge(Side(match.new, new), Side(match.old, old), shared, rules)
    if found in (Sharing.RECORDING, Sharing.COPY):
        return Review(found, heard)
    prompt = _prompt_of(new.part(shared.new.start - 2, shared.new.stop + 2), match, prompts, rules)
    return Review(found, heard if prompt in heard else [*heard, prompt])


def explaining_entry(example: Example, allowed_audio: list[Entry], rules: Rules) -> Entry | None:
    """The allowed audio without which two clips no longer match."""
    new, old = example.clips
    new, old, entries = _strip(new, old, allowed_audio, rules)
    return entries[0] if entries and not _still_match(new, old, rules) else None


def explaining_prompt(example: Example, prompts: list[Prompt], rules: Rules) -> Prompt | None:
    """The known prompt without which two clips are only different speech."""
    new, old = example.clips
    harmless = [prompt for prompt in prompts if prompt.is_known and not prompt.rejected_run]
    new, old, heard = _strip(new, old, harmless, rules)
    if heard and not _still_match(new, old, rules) and not _hold_no_speech(new, old):
        return heard[0]
    return None


def _prompt_of(excerpt: Clip, match: Match, prompts: list[Prompt], rules: Rules) -> Prompt:
    """The prompt that the excerpt is part of, or else a new candidate."""
    for prompt in prompts:
        if shared_audio.overlap(excerpt, prompt.clip).reaches(rules.close_score):
            return prompt
    prompt_id = hashing.number("prompt", match.new.query_hash, excerpt.signature)
    return Prompt(prompt_id, excerpt.signature, sketch=excerpt.sketch)


def _still_match(new: Clip, old: Clip, rules: Rules) -> bool:
    return shared_audio.overlap(new, old).reaches(rules.match_score)


def _hold_no_speech(new: Clip, old: Clip) -> bool:
    return max(new.voiced_bands, old.voiced_bands) < thresholds.OWN_SPEECH_BANDS / 4


def _strip(
    new: Clip, old: Clip, sounds: list[_Sound], rules: Rules
) -> tuple[Clip, Clip, list[_Sound]]:
    """Both clips without the sounds that both hold, and which sounds those are."""
    held = []
    for sound in sounds:
        assert sound.clip
        if (stripped_new := shared_audio.without(new, sound.clip, rules)) is not new and (
            stripped_old := shared_audio.without(old, sound.clip, rules)
        ) is not old:
            new, old = stripped_new, stripped_old
            held.append(sound)
    return new, old, held
