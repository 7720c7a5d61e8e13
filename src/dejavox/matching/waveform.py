"""Cross-correlates two sketches, near the lag at which their signatures agree best.

A copy gives one sharp peak in the correlation's envelope. A person who holds the same pitch twice
gives a comb of peaks, a pitch period apart. So the evidence, `z`, is the highest peak less part of
its highest rival, in standard deviations of chance. Unrelated speech gives about 2, and a copy 10
to 70. Taking the envelope makes polarity, and the phase of a telephone's filters, irrelevant.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavox.features.clip import Clip
from dejavox.features.compiled import compiled, popcount
from dejavox.features.sketch import HAS_SIGNS, SIGN_BYTES
from dejavox.matching.local_dtw import Peak
from dejavox.thresholds import Thresholds

# Signs are compared 64 at a time. A frame is two such words.
_WORD = 64
# The signatures give the lag to within a frame or so, so three words are searched each way.
_REACH_WORDS = 3
_LAGS = 2 * _REACH_WORDS * _WORD
# Up to 4 s is compared. A peak is where a stretch ends, so most of that lies before it.
_FRAMES_BEFORE, _FRAMES_AFTER = 96, 32
# A quarter of a second is tried first, and most pairs get no further.
_TRIAL_WORDS = 16

_Bytes = NDArray[np.uint8]
_Words = NDArray[np.uint64]
_Rivals = tuple[int, float, float]
"""`rival_lags`, `rival_weight` and `highest_rival`, in a form that compiled code can take."""


class Correlation(NamedTuple):
    z: float
    first: int
    last: int
    """The last frame of the stretch on which the waveforms agree.

    Both `first` and `last` are frames of the new clip.
    """


def correlate(
    new: Clip, olds: Sequence[Clip], peaks: Sequence[Peak], thresholds: Thresholds
) -> list[Correlation]:
    """Correlate the new clip with each old one. `z` is 0 where either clip has no sketch."""
    if not (new.sketch and olds):
        return [Correlation(0.0, 0, 0)] * len(olds)
    pairs = [
        (len(old.sketch), old.frame_count, peak.new_end, peak.old_end)
        for old, peak in zip(olds, peaks, strict=True)
    ]
    joined = np.frombuffer(b"".join([old.sketch for old in olds]), np.uint8)
    found = _correlate_all(
        np.frombuffer(new.sketch, np.uint8),
        new.frame_count,
        joined,
        np.array(pairs),
        float(thresholds.trial_z),
        _rivals(thresholds),
        float(thresholds.stretch_agreement),
    )
    return [Correlation(z, int(first), int(last)) for z, first, last in found.tolist()]


def z_by_lag(new: Clip, old: Clip, peak: Peak, thresholds: Thresholds) -> NDArray[np.float64]:
    """Compute the cross-correlation at each lag, in steps of a quarter of a millisecond.

    It is scaled so that its largest magnitude is `z`, which allows for the peak's rival.
    """
    (new_signs, in_new), (old_signs, in_old) = (
        _window(np.frombuffer(clip.sketch, np.uint8), clip.frame_count, end - _FRAMES_BEFORE)
        for clip, end in ((new, peak.new_end), (old, peak.old_end))
    )
    sums = _sums(new_signs, np.flatnonzero(in_new), old_signs, in_old)
    chance = np.sqrt(_WORD * max(min(in_new.sum(), in_old.sum()), 1))
    z, _ = _clear_peak(sums, chance, _rivals(thresholds))
    return sums.astype(np.float64) * (z / max(int(np.abs(sums).max()), 1))


def _rivals(thresholds: Thresholds) -> _Rivals:
    return thresholds.rival_lags, float(thresholds.rival_weight), float(thresholds.highest_rival)


@compiled
def _correlate_all(
    new_sketch: _Bytes,
    new_frames: int,
    old_sketches: _Bytes,
    pairs: NDArray[np.int64],
    trial_z: float,
    rivals: _Rivals,
    stretch_agreement: float,
) -> NDArray[np.float64]:
    """Correlate the new sketch with each of the concatenated old sketches.

    The result has shape (olds, 3), and each row holds the fields of a `Correlation`.
    """
    found, start = np.zeros((len(pairs), 3)), 0
    for n in range(len(pairs)):
        size, old_frames, new_end, old_end = pairs[n]
        if size:
            first = new_end - _FRAMES_BEFORE
            new, in_new = _window(new_sketch, new_frames, first)
            old, in_old = _window(
                old_sketches[start : start + size], old_frames, old_end - _FRAMES_BEFORE
            )
            z, first_word, last_word = _correlate(
                new, in_new, old, in_old, trial_z, rivals, stretch_agreement
            )
            found[n, 0], found[n, 1], found[n, 2] = (
                z,
                first + first_word // 2,
                first + last_word // 2,
            )
        start += size
    return found


@compiled
def _window(sketch: _Bytes, frames: int, first: int) -> tuple[_Words, NDArray[np.bool_]]:
    """Extract a fixed-length window of a sketch's signs, starting at frame `first`.

    `first` may be negative. Returns the signs as 64-bit words, and a mask of the words that have
    signs.
    """
    length = _FRAMES_BEFORE + _FRAMES_AFTER
    signs, present = np.zeros(length * SIGN_BYTES, np.uint8), np.zeros(2 * length, np.bool_)
    at = frames
    for t in range(min(frames, first + length)):
        if sketch[t] & HAS_SIGNS:
            if t >= first:
                for k in range(SIGN_BYTES):
                    signs[(t - first) * SIGN_BYTES + k] = sketch[at + k]
                present[2 * (t - first)] = present[2 * (t - first) + 1] = True
            at += SIGN_BYTES
    return signs.view(np.uint64), present


@compiled
def _correlate(
    new: _Words,
    in_new: NDArray[np.bool_],
    old: _Words,
    in_old: NDArray[np.bool_],
    trial_z: float,
    rivals: _Rivals,
    stretch_agreement: float,
) -> tuple[float, int, int]:
    """Correlate two windows, and return `z` and the first and last word of the matching stretch."""
    words = np.nonzero(in_new)[0]
    # The trial is on the last words before the peak that both clips have.
    trial, tried = np.empty(_TRIAL_WORDS, np.intp), 0
    for word in words:
        if in_old[word] and (word < 2 * _FRAMES_BEFORE or tried < _TRIAL_WORDS):
            trial[tried % _TRIAL_WORDS] = word
            tried += 1
    trial = trial[:tried]
    if _envelope_peak(_sums(new, trial, old, in_old))[0] <= trial_z * np.sqrt(_WORD * len(trial)):
        return 0.0, 0, 0

    sums = _sums(new, words, old, in_old)
    z, lag = _clear_peak(sums, np.sqrt(_WORD * min(len(words), in_old.sum())), rivals)

    # The stretch is the run of words that gains most over a share of the typical agreement.
    agreements, sign = np.zeros(len(words)), 1 if sums[lag] > 0 else -1
    total = squares = 0.0
    for n, word in enumerate(words):
        at = word - _REACH_WORDS + lag // _WORD
        if 0 <= at < len(old) - 1 and in_old[at] and in_old[at + 1]:
            agreements[n] = sign * _agreement(new[word], old[at], old[at + 1], lag % _WORD)
            total, squares = total + agreements[n], squares + agreements[n] ** 2
    bar = squares / max(total, 1.0) * stretch_agreement
    best, gain, start, first, last = 0.0, 0.0, 0, 0, 0
    for n in range(len(words)):
        if gain <= 0:
            gain, start = 0.0, n
        gain += agreements[n] - bar
        if gain > best:
            best, first, last = gain, start, n
    return z, words[first], words[last]


@compiled
def _sums(
    new: _Words, words: NDArray[np.intp], old: _Words, in_old: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """Cross-correlate the given words of the new signs with the old signs, at every lag."""
    sums = np.zeros(_LAGS, np.int64)
    for word in words:
        for step in range(2 * _REACH_WORDS):
            at = word - _REACH_WORDS + step
            if 0 <= at < len(old) - 1 and in_old[at] and in_old[at + 1]:
                signs, low, high, out = new[word], old[at], old[at + 1], sums[step * _WORD :]
                for shift in range(_WORD):
                    out[shift] += _agreement(signs, low, high, shift)
    return sums


@compiled
def _agreement(signs: np.uint64, low: np.uint64, high: np.uint64, shift: int) -> int:
    """Count equal bits minus unequal bits between `signs` and a shifted word of the old signs.

    That word is the 64 bits that begin `shift` bits into `low` and continue into `high`.
    """
    shifted = (low >> np.uint64(shift)) | ((high << np.uint64(1)) << np.uint64(_WORD - 1 - shift))
    return _WORD - 2 * int(np.int64(popcount(signs ^ shifted)))


@compiled
def _clear_peak(sums: NDArray[np.int64], chance: float, rivals: _Rivals) -> tuple[float, int]:
    """Compute `z`, the envelope's peak less part of its highest rival, and the peak's lag.

    `chance` is the standard deviation of the sums of unrelated signs.
    """
    rival_lags, rival_weight, highest_rival = rivals
    peak, lag = _envelope_peak(sums)
    before, after = sums[: max(lag - rival_lags, 0)], sums[lag + rival_lags :]
    rival = max(_envelope_peak(before)[0], _envelope_peak(after)[0])
    return peak / chance - rival_weight * min(rival / chance, highest_rival), lag


@compiled
def _envelope_peak(sums: NDArray[np.int64]) -> tuple[float, int]:
    """Find the envelope's peak, and the lag beside it at which the correlation is largest.

    The band is centred near a quarter of the sample rate, so neighbouring lags are in quadrature.
    """
    if len(sums) < 3:
        return 0.0, 0
    best, at = 0.0, 1
    for lag in range(1, len(sums) - 1):
        square = sums[lag] ** 2 + (sums[lag + 1] - sums[lag - 1]) ** 2 / 4
        if square > best:
            best, at = square, lag
    largest = at - 1
    for lag in (at, at + 1):
        largest = lag if abs(sums[lag]) > abs(sums[largest]) else largest
    return np.sqrt(best), largest
