"""Scores two signatures as if one could be moved in pitch, and then also as if it were reordered.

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

# Steps of 3% reach a fifth each way, as far apart as two clips get that each waver by a tenth.
_RATIOS = np.exp(0.03 * np.arange(-7, 8))
# A moved band lies between two others. It is marked only if they give it a clear sign.
_CLEAR_SIGN = 0.3


class Scores(NamedTuple):
    in_order: float
    """Each frame may move by its own amount."""
    in_any_order: float
    """Every frame moves by the same amount."""


def scores(new: Signature, old: Signature) -> Scores:
    """The cost is 30 times that of the local DTW, so cut long clips."""
    moved = _moved(signature.unpack(new), *_sources())
    return Scores(
        local_dtw.score_of_best_frames(moved, old), local_dtw.score_in_any_order(moved, old)
    )


@functools.cache
def _sources() -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Shape (ratios, bits, 2): the two bits that each bit is read from, and their weights."""
    centres, bands = telephone_centres_hz(), np.arange(TELEPHONE_BANDS)
    at = np.interp(centres / _RATIOS[:, None], centres, bands, left=-1, right=-1)
    below = np.clip(at.astype(np.intp), 0, TELEPHONE_BANDS - 2)
    weights = np.stack([1 - (at - below), at - below], axis=-1) * (at >= 0)[..., None]
    bits, by_bit = signature.BIT_OF_BAND, np.argsort(signature.BIT_OF_BAND)
    return bits[np.stack([below, below + 1], axis=-1)][:, by_bit].copy(), weights[:, by_bit].copy()


@compiled
def _moved(
    frames: NDArray[np.int8], sources: NDArray[np.intp], weights: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Shape (ratios, 3, frames): the frames at each pitch, as `local_dtw.expand` gives them."""
    words = np.empty((len(sources), 3, len(frames)), np.int64)
    for ratio in range(len(sources)):
        for t, frame in enumerate(frames):
            signs, mask = np.int64(0), np.int64(0)
            for bit in range(TELEPHONE_BANDS):
                level = weights[ratio, bit, 0] * frame[sources[ratio, bit, 0]]
                level += weights[ratio, bit, 1] * frame[sources[ratio, bit, 1]]
                signs |= np.int64(level > _CLEAR_SIGN) << bit
                mask |= np.int64(abs(level) > _CLEAR_SIGN) << bit
            words[ratio, 0, t], words[ratio, 1, t] = signs, mask
            words[ratio, 2, t] = local_dtw.MARKED * popcount(mask)
    return words
