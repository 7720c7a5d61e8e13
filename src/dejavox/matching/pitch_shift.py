"""Signature scores that allow for a pitch shift, with the frames in order or reordered.

A change of speed moves every harmonic, so the local DTW sees little of a copy whose speed wavers,
and only one piece of a copy that has been reordered. Undoing that recovers much of its score. A
person's repeat gains far less, because its harmonics also rise and fall differently.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavox.features import signature
from dejavox.features.compiled import compiled, popcount
from dejavox.features.fbank import TELEPHONE_BANDS, telephone_centres_hz
from dejavox.features.signature import Signature
from dejavox.matching import local_dtw
from dejavox.thresholds import Thresholds

_LOG_STEP = 0.03


class Scores(NamedTuple):
    in_order: float
    """The score with the frames in order, where each frame may have its own pitch shift."""
    in_any_order: float
    """The score with the frames in any order, where all frames have the same pitch shift."""


def scores(new: Signature, old: Signature, thresholds: Thresholds) -> Scores:
    """Score two signatures at every pitch. It costs 30 local DTWs, so cut long clips first."""
    moved = _moved(
        signature.unpack(new), *_sources(thresholds.shift_steps), float(thresholds.clear_sign)
    )
    return Scores(
        local_dtw.score_of_best_frames(moved, old), local_dtw.score_in_any_order(moved, old)
    )


@functools.cache
def _sources(steps: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Build the interpolation table that shifts a frame's pitch by each ratio.

    Returns the two source bits of each output bit, and their weights. Both arrays have shape
    (ratios, bits, 2).
    """
    centres, bands = telephone_centres_hz(), np.arange(TELEPHONE_BANDS)
    ratios = np.exp(_LOG_STEP * np.arange(-steps, steps + 1))
    at = np.interp(centres / ratios[:, None], centres, bands, left=-1, right=-1)
    below = np.clip(at.astype(np.intp), 0, TELEPHONE_BANDS - 2)
    weights = np.stack([1 - (at - below), at - below], axis=-1) * (at >= 0)[..., None]
    bits, by_bit = signature.BIT_OF_BAND, np.argsort(signature.BIT_OF_BAND)
    return bits[np.stack([below, below + 1], axis=-1)][:, by_bit].copy(), weights[:, by_bit].copy()


@compiled
def _moved(
    frames: NDArray[np.int8],
    sources: NDArray[np.intp],
    weights: NDArray[np.float64],
    clear_sign: float,
) -> NDArray[np.int64]:
    """Shift the frames' pitch by each ratio.

    The result has shape (ratios, 3, frames), with each version in the format of `local_dtw.expand`.
    """
    words = np.empty((len(sources), 3, len(frames)), np.int64)
    for ratio in range(len(sources)):
        for t, frame in enumerate(frames):
            signs, mask = np.int64(0), np.int64(0)
            for bit in range(TELEPHONE_BANDS):
                level = weights[ratio, bit, 0] * frame[sources[ratio, bit, 0]]
                level += weights[ratio, bit, 1] * frame[sources[ratio, bit, 1]]
                signs |= np.int64(level > clear_sign) << bit
                mask |= np.int64(abs(level) > clear_sign) << bit
            words[ratio, 0, t], words[ratio, 1, t] = signs, mask
            words[ratio, 2, t] = local_dtw.MARKED * popcount(mask)
    return words
