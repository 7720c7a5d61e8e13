"""What two clips share, and whether that is the callers' speech or only something beside it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavox import thresholds
from dejavox.features import signature
from dejavox.features.clip import Clip
from dejavox.matching import local_dtw, waveform
from dejavox.matching.local_dtw import Alignment, Peak
from dejavox.rules import Rules


class Overlap(NamedTuple):
    """The stretch on which two clips agree best, by their signatures or by their waveforms."""

    new: slice
    old: slice
    score: float
    agreement: float
    z: float
    voice_share: float
    """How much of what agrees is the callers' own voices, and not an echo or a noise."""

    @property
    def has_same_waveform(self) -> bool:
        return self.z >= thresholds.WAVEFORM_Z

    def reaches(self, score: float) -> bool:
        """Whether the signatures score that much, or the waveforms leave no doubt."""
        return self.score >= score or self.has_same_waveform


class Remainder(NamedTuple):
    """What is left of two clips, once all that they share has been blanked."""

    new: Clip
    old: Clip
    shared_frames: int
    agreement: float
    """Between what is left, at the lag of what was shared."""


def overlap(new: Clip, old: Clip) -> Overlap:
    """Memory is the product of the lengths, so cut long clips."""
    alignment = local_dtw.align(new.signature, old.signature)
    if not alignment.score:
        return Overlap(slice(0, 0), slice(0, 0), 0, 0, 0, 0)
    first, last = _core(alignment)
    in_new = [int(alignment.new[first]), int(alignment.new[last])]
    in_old = [int(alignment.old[first]), int(alignment.old[last])]
    # The path may wander at its end, so the lag is the one at which most of the score is earned.
    lags = alignment.new - alignment.old
    lag = int(np.bincount(lags - lags.min(), _gains(alignment)).argmax() + lags.min())
    peak = Peak(alignment.score, int(alignment.new[-1]), int(alignment.new[-1]) - lag)
    (found,) = waveform.correlate(new, [old], [peak])
    voice_share = _voice_share(new, old, alignment)
    if found.z >= thresholds.WAVEFORM_Z:
        # A codec can spoil the signatures over much of a stretch whose waveforms still agree.
        in_new += [found.first, found.last]
        in_old += [found.first - lag, found.last - lag]
        frames = np.arange(max(found.first, lag, 0), found.last + 1)
        is_voice = new.is_voice[frames] & old.is_voice.take(frames - lag, mode="clip")
        voice_share = max(voice_share, int(is_voice.sum()) / max(len(frames), 1))
    new_frames, old_frames = (slice(max(min(ends), 0), max(ends) + 1) for ends in (in_new, in_old))
    return Overlap(
        new_frames, old_frames, alignment.score, alignment.agreement, found.z, voice_share
    )


def without(clip: Clip, sound: Clip, rules: Rules) -> Clip:
    """`clip`, blanked only where `sound` is heard: half of a prompt must not hide what follows."""
    for _ in range(thresholds.PROMPT_PARTS):
        (peak,) = local_dtw.peaks(clip.signature, [sound.signature])
        if peak.score < thresholds.ALIKE_SCORE:
            break
        # The sound may be minutes long, so only the stretch around the peak is aligned.
        found = overlap(clip, sound.cut(peak.old_end, 4 * clip.frame_count))
        if not found.reaches(rules.close_score):
            break
        clip = _blank(clip, found.new)
    return clip


def remainder(new: Clip, old: Clip, shared: Overlap, rules: Rules) -> Remainder:
    lag, shared_frames = shared.new.start - shared.old.start, 0
    for _ in range(thresholds.PROMPT_PARTS):
        shared_frames += shared.new.stop - shared.new.start
        new, old = _blank(new, shared.new), _blank(old, shared.old)
        if not (shared := overlap(new, old)).reaches(rules.match_score):
            break
    a, b = (
        signature.unpack(new.signature)[max(lag, 0) :],
        signature.unpack(old.signature)[max(-lag, 0) :],
    )
    products = a[: len(b)] * b[: len(a)]
    marked = max(int(np.count_nonzero(products)), thresholds.OWN_SPEECH_BANDS)
    return Remainder(new, old, shared_frames, int(products.sum()) / marked)


def past_noises(
    new: Clip, old: Clip, shared: Overlap, rules: Rules
) -> tuple[Clip, Clip, Overlap] | None:
    """The clips and their overlap with shared echoes and noises blanked, if they still match."""
    for _ in range(thresholds.PROMPT_PARTS):
        if shared.voice_share >= thresholds.VOICE_SHARE:
            return new, old, shared
        new, old = _blank(new, shared.new), _blank(old, shared.old)
        if not (shared := overlap(new, old)).reaches(rules.match_score):
            break
    return None


def _gains(alignment: Alignment) -> NDArray[np.int64]:
    """What each step of the path earns."""
    return np.maximum(np.diff(alignment.running, prepend=0), 0)


def _voice_share(new: Clip, old: Clip, alignment: Alignment) -> float:
    gains = _gains(alignment)
    is_voice = new.is_voice[alignment.new] & old.is_voice[alignment.old]
    return float(gains[is_voice].sum() / gains.sum())


def _blank(clip: Clip, frames: slice) -> Clip:
    return clip.blank(frames.start - thresholds.BLUR_FRAMES, frames.stop + thresholds.BLUR_FRAMES)


def _core(alignment: Alignment) -> tuple[int, int]:
    """The first and last of the steps that earn the middle 90% of the score.

    The path's own ends say little, because a path runs on through silence for free.
    """
    running = np.maximum.accumulate(alignment.running)
    first, last = np.searchsorted(running, [0.05 * running[-1], 0.95 * running[-1]])
    return int(first), int(last)
