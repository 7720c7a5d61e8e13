"""The `default` profile's view of a clip: its harmonic pattern, free of gain and equalisation."""

import numpy as np
from scipy.ndimage import uniform_filter1d

from dejavox.detect.compiled import compiled
from dejavox.detect.fbank import Frames

# The reference level is the 8th loudest frame, so that a beep cannot set it.
_REFERENCE_RANK = 8
_FAINT = 10 ** (-42 / 10)
_NOISE_QUANTILE = 0.3
_NOISE_WEIGHT = 32.0
# A clip under 0.8 s may have no pause, so its quiet frames are speech and not noise.
_SHORT_FRAMES = 25
# Frames this far under the reference are padding, and say nothing about the clip's noise.
_PADDING = 10 ** (-70 / 10)
# Speech has at least this many frames with three or more spectral peaks above the floor.
_SPEECH_FRAMES = 4


def speech(energies: Frames) -> Frames | None:
    """The energies over a floor that hides whatever is faint or is steady noise.

    None for silence, steady noise and tones, which would all match their own kind.
    """
    loudness = energies.sum(axis=1)
    rank = min(_REFERENCE_RANK, len(energies) // 3 + 1)
    reference = np.sort(loudness)[-rank]
    faint = np.float32(_FAINT * reference / energies.shape[1] + 1e-10)
    heard = energies[loudness >= reference * _PADDING]
    noise = np.sort(heard.T)[:, int(len(heard) * _NOISE_QUANTILE)]
    weight = _NOISE_WEIGHT * min(1.0, len(heard) / _SHORT_FRAMES) ** 2
    if _peaked_frames(energies, faint + noise * (2.5 + weight / 8)) < _SPEECH_FRAMES:
        return None
    floored: Frames = energies + (faint + noise * weight)
    return floored


@compiled
def _peaked_frames(energies: Frames, floor: Frames) -> int:
    frames = 0
    for bands in energies:
        peaks = 0
        for k in range(2, len(bands) - 2):
            around = max(bands[k - 1], bands[k + 1], 1.5 * bands[k - 2], 1.5 * bands[k + 2])
            peaks += bands[k] > max(around, floor[k])
        frames += peaks >= 3
    return frames


def pattern(energies: Frames, *, bands: int, frames: int) -> Frames:
    """Levels in dB, less their average over `bands` bands and then over `frames` frames."""
    levels = np.log10(energies) * np.float32(10)
    levels -= uniform_filter1d(levels, bands, axis=1, mode="nearest")
    levels -= uniform_filter1d(levels, frames, axis=0, mode="nearest")
    return levels
