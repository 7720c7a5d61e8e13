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
from dejavox.features.signature import FRAME_BYTES
from dejavox.features.sketch import HAS_SIGNS, SIGN_BYTES
from dejavox.matching.local_dtw import Peak, Peaks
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
# Words in the short stretches that are also tried alone, and in the span before the peak that they
# are taken from. A slip, a cut or a drifting clock leaves only such a stretch at any one lag.
_SHORT_WORDS, _SHORT_SPAN = (12, 24), 36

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


def correlate(new: Clip, old: Clip, peak: Peak, thresholds: Thresholds) -> Correlation:
    """Correlate two clips near their peak. `z` is 0 if either has no sketch."""
    peaks = Peaks(np.array([peak.score]), np.array([peak.new_end]), np.array([peak.old_end]))
    z, first, last = correlate_each(new, [old], peaks, thresholds)[0]
    return Correlation(float(z), int(first), int(last))


def correlate_each(
    new: Clip, olds: Sequence[Clip], peaks: Peaks, thresholds: Thresholds
) -> NDArray[np.float64]:
    """Correlate a clip with each old one, near their peak.

    Each row of the result holds the fields of a `Correlation`.
    """
    if not (new.sketch and olds):
        return np.zeros((len(olds), 3))
    sizes = np.array([(len(old.sketch), len(old.signature) // FRAME_BYTES) for old in olds])
    return _correlate_all(
        np.frombuffer(new.sketch, np.uint8),
        new.frame_count,
        np.frombuffer(b"".join([old.sketch for old in olds]), np.uint8),
        np.column_stack([sizes, peaks.new_ends, peaks.old_ends]),
        peaks.scores * (thresholds.short_stretch_support / thresholds.score_per_z),
        float(thresholds.trial_z),
        _rivals(thresholds),
        float(thresholds.stretch_agreement),
        float(thresholds.short_stretch_cost),
    )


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
    borne_out: NDArray[np.float64],
    trial_z: float,
    rivals: _Rivals,
    stretch_agreement: float,
    short_stretch_cost: float,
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
                new,
                in_new,
                old,
                in_old,
                trial_z,
                rivals,
                stretch_agreement,
                (short_stretch_cost, borne_out[n]),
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
    short_limits: tuple[float, float],
) -> tuple[float, int, int]:
    """Correlate two windows, and return `z` and the first and last word of the matching stretch.

    `short_limits` are the cost of a short stretch, and the `z` that the signatures bear out.
    """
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
    sign = 1 if sums[lag] > 0 else -1
    cost, borne_out = short_limits
    both = words[in_old[words]]
    before_peak = both[: max(np.searchsorted(both, 2 * _FRAMES_BEFORE + 4), _SHORT_SPAN)]
    short_z, short_lag, short_sign = _best_short(
        new, before_peak[-_SHORT_SPAN:], old, in_old, rivals, cost
    )
    short_z = min(short_z, max(borne_out, short_z / 2))
    if short_z > z:
        z, lag, sign = short_z, short_lag, short_sign

    # The stretch is the run of words that gains most over a share of the typical agreement.
    agreements = np.zeros(len(words))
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
def _best_short(
    new: _Words,
    words: NDArray[np.intp],
    old: _Words,
    in_old: NDArray[np.bool_],
    rivals: _Rivals,
    cost: float,
) -> tuple[float, int, int]:
    """Find the best short stretch of these words: its `z` less its cost, its lag and its sign."""
    hop = 4
    running = np.zeros((len(words) // hop + 1, _LAGS), np.int64)
    for n in range(1, len(running)):
        piece = words[len(words) - n * hop : len(words) - (n - 1) * hop]
        running[n] = running[n - 1] + _sums(new, piece, old, in_old)
    best = (0.0, 0, 1)
    for size in _SHORT_WORDS:
        for start in range(len(running) - size // hop):
            sums = running[start + size // hop] - running[start]
            z, lag = _clear_peak(sums, np.sqrt(_WORD * size), rivals)
            if z - cost / size > best[0]:
                best = (z - cost / size, lag, 1 if sums[lag] > 0 else -1)
    return best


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
    rest = sums.copy()
    rest[max(lag - rival_lags, 0) : lag + rival_lags] = 0
    second, at = _envelope_peak(rest)
    z = (peak - rival_weight * min(second, highest_rival * chance)) / chance
    if second > highest_rival * chance:
        # One high rival is an echo. More than one is the comb of a pitch that does not move.
        rest[max(at - rival_lags, 0) : at + rival_lags] = 0
        if _envelope_peak(rest)[0] > highest_rival * chance:
            z = (peak - second) / chance
    return z, lag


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
