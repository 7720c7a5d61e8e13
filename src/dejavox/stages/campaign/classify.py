"""Classifies a match: is it evidence of copying, or do its queries only share a background sound?

Allowed audio and known prompts are cut out first. What is left is judged by how much the two
queries share, and by whether each has speech of its own beside that.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavox.features.clip import Clip
from dejavox.matching import evidence, shared_audio
from dejavox.matching.shared_audio import Overlap, Remainder
from dejavox.stages.campaign.sounds import Sound
from dejavox.state import hashing
from dejavox.thresholds import Thresholds
from dejavox_schemas.internal import Match, MatchEvidence, QueryInfo


class Sharing(Enum):
    RECORDING = auto()
    """One recording is all the speech of a query. A second use is enough to be a replay."""
    COPY = auto()
    """They look like copies. It takes a third to page, but one account's second is suspect."""
    COPY_OR_PROMPT = auto()
    """One account's queries share a part. That counts as a copy, until it is known as a prompt."""
    BACKGROUND = auto()
    """They share a prompt, an echo or a noise, beside whatever each caller says."""


class Classification(NamedTuple):
    sharing: Sharing
    prompts: list[Sound]
    """The prompts, known or not, that both queries hold."""
    allowed: Sound | None = None
    """The allowed audio without which they do not match."""
    has_other_speech: bool = True
    """False if known prompts are all the speech in both queries."""
    evidence: MatchEvidence | None = None
    """The evidence that is left, if any sound was cut out."""

    @property
    def are_copies(self) -> bool:
        """Whether the queries are copies of each other, apart from any prompt."""
        return self.sharing in (Sharing.RECORDING, Sharing.COPY)


def classify(
    match: Match, sounds: list[Sound], thresholds: Thresholds, prompts_leak: bool = False
) -> Classification:
    """Classify a match that carries its clips, given allowed audio and the prompts it may hold.

    `prompts_leak` says that the tenant's calls are known to open with many different prompts.
    """
    new = Clip(match.new_signature, match.new_sketch)
    old = Clip(match.old_signature, match.old_sketch)
    prompts = [sound for sound in sounds if not sound.entry]
    new, old, allowed = _cut_out(new, old, [sound for sound in sounds if sound.entry], thresholds)
    if allowed and not shared_audio.overlap(new, old, thresholds).reaches(thresholds.match_score):
        return Classification(Sharing.BACKGROUND, [], allowed[0])

    known = [prompt for prompt in prompts if prompt.is_known(thresholds)]
    new, old, held = _cut_out(new, old, known, thresholds)
    shared = shared_audio.overlap(new, old, thresholds)
    if held and not shared.reaches(thresholds.match_score):
        has_other_speech = _is_speech(max(new.voiced_bands, old.voiced_bands), thresholds)
        # Being taken for a prompt must not make a recording safe to probe one account with.
        is_mono = max(len(match.new.channel_keys), len(match.old.channel_keys)) < 2
        is_probe = match.is_at_one_account and is_mono and not has_other_speech
        sharing = Sharing.COPY if is_probe else Sharing.BACKGROUND
        return Classification(sharing, held, has_other_speech=has_other_speech)

    found = Classification(Sharing.BACKGROUND, held)
    # The same samples share their voice too, however little of the clip that is.
    in_voices: tuple[Clip, Clip, Overlap] | None = new, old, shared
    if match.new.audio_hash != match.old.audio_hash:
        in_voices = shared_audio.past_noises(new, old, shared, thresholds)
    if in_voices:
        new, old, shared = in_voices
        found = Classification(_judge(match, new, old, shared, thresholds), held)
    opens_both = _opens_both(match, new, old, shared, thresholds)
    excerpt = new.part(shared.new.start - 2, shared.new.stop + 2)
    if found.are_copies and opens_both:
        rest = shared_audio.remainder(new, old, shared, thresholds)
        if opening := _judge_an_opening(match, rest, thresholds, prompts_leak=prompts_leak):
            found = Classification(opening, held)
        elif prompts_leak and _is_doubtful(match, rest, excerpt, prompts, thresholds):
            found = Classification(Sharing.COPY, held)
    if found.are_copies and match.evidence and new.signature != match.new_signature:
        # The match's own evidence may have come from the sounds that have been cut out.
        left = evidence.between(new, old, thresholds).evidence
        sharing = found.sharing if left.strength >= thresholds.close_score else Sharing.BACKGROUND
        return found._replace(sharing=sharing, evidence=left)
    if found.are_copies:
        return found
    prompt = _prompt_of(excerpt, prompts, thresholds) or Sound(
        hashing.number("prompt", match.new.query_hash, excerpt.signature),
        excerpt.signature,
        sketch=excerpt.sketch,
        opens_calls=opens_both and shared.has_same_waveform and _are_two_accounts(match),
    )
    return found if prompt in held else found._replace(prompts=[*held, prompt])


def _cut_out(
    new: Clip, old: Clip, sounds: list[Sound], thresholds: Thresholds
) -> tuple[Clip, Clip, list[Sound]]:
    """Blank the sounds that both clips hold. Returns the two clips, and those sounds."""
    held = []
    for sound in sounds:
        if (cut_new := shared_audio.without(new, sound.clip, thresholds)) is not new and (
            cut_old := shared_audio.without(old, sound.clip, thresholds)
        ) is not old:
            new, old = cut_new, cut_old
            held.append(sound)
    return new, old, held


def _prompt_of(excerpt: Clip, prompts: list[Sound], thresholds: Thresholds) -> Sound | None:
    """Return the first of the prompts that the excerpt is part of."""
    for prompt in prompts:
        if shared_audio.overlap(excerpt, prompt.clip, thresholds).reaches(thresholds.close_score):
            return prompt
    return None


def _judge(match: Match, new: Clip, old: Clip, shared: Overlap, thresholds: Thresholds) -> Sharing:
    """Classify a match whose echoes, noises and known sounds have been blanked."""
    # The verifier accepts most callers who carry a prompt, and few probes. And a prompt is heard at
    # many accounts, where probes behind a decoy may all be at one.
    both_accepted = bool(match.new.accepted and match.old.accepted)
    may_be_probes = match.is_at_one_account and not both_accepted
    if _only_one_channel_is_shared(match.new, match.old, thresholds):
        is_probe = may_be_probes and not _has_an_unaltered_channel(match.new, match.old)
        return Sharing.COPY_OR_PROMPT if is_probe else Sharing.BACKGROUND

    key_span = _shared_key_span(match.new, match.old, thresholds)
    if key_span >= thresholds.whole_share:
        return Sharing.RECORDING
    rest = shared_audio.remainder(new, old, shared, thresholds)
    sees_enough = any(
        _sees_enough(*side, rest, thresholds) for side in ((match.new, new), (match.old, old))
    )
    own_bands = _own_bands(rest, thresholds)
    looks_clean = shared.agreement >= thresholds.clean_agreement
    if looks_clean and not sees_enough and _are_long(match.new, match.old, thresholds):
        # A clean copy would share its keys all along. If it does not, the unseen parts differ.
        own_bands = np.inf if key_span < thresholds.prompt_share else own_bands
    if not _is_speech(own_bands, thresholds):
        return Sharing.RECORDING if sees_enough else Sharing.COPY

    # A room's tail matches nothing, and can be a large part of a reverberant copy.
    tail_bands = 0 if looks_clean else thresholds.tail_share * new.voiced_bands
    shortest = min(match.new.frame_count, match.old.frame_count)
    is_minor = max(rest.shared_frames / shortest, key_span) < thresholds.prompt_share
    has_own_speech = own_bands >= max(thresholds.own_speech_bands, tail_bands)
    shared_frames = max(rest.shared_frames, key_span * match.new.frame_count)
    if match.is_at_one_account and shared_frames >= thresholds.longest_prompt_frames:
        # So long a stretch would have been heard at other accounts first, if it were a prompt.
        return Sharing.COPY
    if has_own_speech and (is_minor or both_accepted) and not _also_match(rest, thresholds):
        return Sharing.COPY_OR_PROMPT if may_be_probes else Sharing.BACKGROUND
    return Sharing.COPY


def _also_match(rest: Remainder, thresholds: Thresholds) -> bool:
    """Whether the speech beside a shared stretch is a likely copy too, as when pauses are cut."""
    reading = evidence.between(rest.new, rest.old, thresholds)
    return reading.evidence.strength >= thresholds.close_score


def _judge_an_opening(
    match: Match, rest: Remainder, thresholds: Thresholds, *, prompts_leak: bool
) -> Sharing | None:
    """Classify a sound that opens both clips, or return None if it cannot be taken for a prompt.

    Where prompts leak, it may be any share of a clip, and one of the callers may say nothing.
    """
    fewest, most = sorted((rest.new.voiced_bands, rest.old.voiced_bands))
    if most < thresholds.own_speech_bands:
        return None
    is_new_terse = rest.new.voiced_bands == fewest
    terse, other = (match.new, match.old) if is_new_terse else (match.old, match.new)
    is_silent = not _is_speech(fewest, thresholds)
    if not _are_two_accounts(match):
        # Unless the verifier rejects the sound by itself, it may be cut from the customer's call.
        may_be_a_replay = is_silent and terse.accepted is not False
        return Sharing.COPY_OR_PROMPT if prompts_leak and not may_be_a_replay else None
    has_answered = terse.accepted and fewest >= thresholds.own_speech_bands
    if other.accepted and (has_answered or (is_silent and terse.accepted is False)):
        # The decisions follow what each caller said, and not the sound, in any tenant.
        return Sharing.BACKGROUND
    may_be_a_break_in = is_silent and terse.accepted and not other.accepted
    return Sharing.BACKGROUND if prompts_leak and not may_be_a_break_in else None


def _is_doubtful(
    match: Match, rest: Remainder, excerpt: Clip, prompts: list[Sound], thresholds: Thresholds
) -> bool:
    """Whether a seeming replay at two accounts may be two callers who said little or nothing.

    It may if either has a word beside the sound, or if that sound has opened other calls.
    """
    if not _are_two_accounts(match):
        return False
    if _is_speech(max(rest.new.voiced_bands, rest.old.voiced_bands), thresholds):
        return True
    openings = [prompt for prompt in prompts if prompt.opens_calls]
    is_accepted = match.new.accepted or match.old.accepted
    return not is_accepted and _prompt_of(excerpt, openings, thresholds) is not None


def _opens_both(
    match: Match, new: Clip, old: Clip, shared: Overlap, thresholds: Thresholds
) -> bool:
    """Whether neither clip has speech before what they share, and one is a whole query."""
    before = new.part(0, shared.new.start), old.part(0, shared.old.start)
    is_whole = new.frame_count >= match.new.frame_count or old.frame_count >= match.old.frame_count
    return is_whole and all(clip.voiced_bands < thresholds.own_speech_bands for clip in before)


def _are_two_accounts(match: Match) -> bool:
    return bool(match.new.speaker and match.old.speaker) and not match.is_at_one_account


def _sees_enough(query: QueryInfo, clip: Clip, rest: Remainder, thresholds: Thresholds) -> bool:
    """Whether the match carries most of the query, or shares more than a prompt would."""
    is_whole = clip.frame_count >= thresholds.whole_share * query.frame_count
    return is_whole or rest.shared_frames >= thresholds.longest_prompt_frames


def _is_speech(voiced_bands: float, thresholds: Thresholds) -> bool:
    return voiced_bands >= thresholds.no_speech_share * thresholds.own_speech_bands


def _own_bands(rest: Remainder, thresholds: Thresholds) -> float:
    """Measure the unrelated speech of whichever clip has less of it, in marked bands."""
    if rest.agreement >= thresholds.unrelated_agreement:
        return 0
    return min(rest.new.voiced_bands, rest.old.voiced_bands)


def _are_long(a: QueryInfo, b: QueryInfo, thresholds: Thresholds) -> bool:
    return all(len(_keys(query.anchor_keys)) >= thresholds.spread_anchors for query in (a, b))


def _only_one_channel_is_shared(a: QueryInfo, b: QueryInfo, thresholds: Thresholds) -> bool:
    """Whether the queries have two parties, and the other party differs between them."""
    fewest, most = sorted((len(a.channel_keys), len(b.channel_keys)))
    if fewest < 2:
        # A caller who says nothing leaves only the prompt, which a machine plays unaltered.
        return most >= 2 and _has_an_unaltered_channel(a, b)
    others = _keys(b"".join(channel.anchor_keys for channel in b.channel_keys))
    common = [int(np.isin(_keys(c.anchor_keys), others).sum()) for c in a.channel_keys]
    return sum(keys >= thresholds.channel_keys for keys in common) < 2


def _has_an_unaltered_channel(a: QueryInfo, b: QueryInfo) -> bool:
    return any(x.loudest_hash == y.loudest_hash for x in a.channel_keys for y in b.channel_keys)


def _shared_key_span(a: QueryInfo, b: QueryInfo, thresholds: Thresholds) -> float:
    """Measure the share of a long clip `a` over which it has keys in common with `b`.

    Two clips may have a key in common by chance, so one that is far from the rest is left out.
    """
    if not _are_long(a, b, thresholds):
        return 0.0
    keys, others = _keys(a.anchor_keys), _keys(b.anchor_keys)
    common = np.flatnonzero(np.isin(keys, others))
    has_neighbour = np.diff(common) <= thresholds.neighbour_share * len(keys)
    firsts, lasts = common[:-1][has_neighbour], common[1:][has_neighbour]
    return float(lasts[-1] - firsts[0] + 1) / len(keys) if len(firsts) else 0.0


def _keys(packed: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(packed, "<u4")
