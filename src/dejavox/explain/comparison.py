"""Lays two clips against each other with FastDTW, over the stretch where they agree best."""

from dataclasses import dataclass

import numpy as np
from fastdtw import fastdtw
from numpy.typing import NDArray

from dejavox.audio import Samples
from dejavox.features import harmonics, signature
from dejavox.features.fbank import Frames, fbank
from dejavox.matching.local_dtw import align, peaks

# FastDTW is slow, and 8 s is as much as a picture can show.
_FRAMES = 256
_RANGE_DB = 60
_RADIUS = 4


@dataclass(frozen=True)
class AlignedPair:
    spectrograms: tuple[Frames, Frames]
    """In dB under each clip's own peak."""
    path: NDArray[np.intp]
    """Shape (2, steps): the frames of the two clips that lie against each other."""
    difference: Frames
    """In dB along the path, apart from any difference in overall level."""


def compare(first: Samples, second: Samples) -> AlignedPair:
    energies = fbank(first), fbank(second)
    a, b = (_decibels(bands) for bands in energies)
    in_a, in_b = _shared_stretch(*energies)
    _, steps = fastdtw(_shape(a[in_a]), _shape(b[in_b]), radius=_RADIUS, dist=2)
    path = np.array(steps).T + np.array([[in_a.start], [in_b.start]])
    difference = b[path[1]] - a[path[0]]
    return AlignedPair((a, b), path, difference - np.median(difference))


def _decibels(energies: Frames) -> Frames:
    levels = 10 * np.log10(energies + np.float32(1e-12))
    floored: Frames = np.maximum(levels - levels.max(), -_RANGE_DB)
    return floored


def _shape(levels: Frames) -> Frames:
    centred: Frames = levels - levels.mean()
    return centred


def _shared_stretch(first: Frames, second: Frames) -> tuple[slice, slice]:
    """Find the shared stretch by the detector's local DTW, or else take the two beginnings."""
    speech = [harmonics.speech(energies) for energies in (first, second)]
    signatures = [signature.signature(found.energies) for found in speech if found]
    if len(signatures) == 2:
        (peak,) = peaks(signatures[0], signatures[1:])
        starts = [max(end + 1 - _FRAMES, 0) for end in (peak.new_end, peak.old_end)]
        size = signature.FRAME_BYTES
        found = align(
            *(
                s[at * size : (at + _FRAMES) * size]
                for s, at in zip(signatures, starts, strict=True)
            )
        )
        if len(found.new):
            return (
                slice(starts[0] + found.new[0], starts[0] + found.new[-1] + 1),
                slice(starts[1] + found.old[0], starts[1] + found.old[-1] + 1),
            )
    return slice(0, _FRAMES), slice(0, _FRAMES)
