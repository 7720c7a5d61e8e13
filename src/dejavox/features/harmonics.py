"""The `default` profile's view of a clip: its harmonic pattern, free of gain and equalisation."""

import numpy as np
from scipy.ndimage import uniform_filter1d

from dejavox import thresholds
from dejavox.features.compiled import compiled
from dejavox.features.fbank import Frames

# A band's steady noise is the level that it stays under for this share of the time.
_NOISE_QUANTILE = 0.3


def speech(energies: Frames) -> Frames | None:
    """The energies with a floor added, which hides whatever is faint or is steady noise.

    Returns None for silence, steady noise and tones, which would all match their own kind.
    """
    loudness = energies.sum(axis=1)
    rank = min(thresholds.REFERENCE_RANK, len(energies) // 3 + 1)
    level = np.sort(loudness)[-rank]
    faint = np.float32(10 ** (-thresholds.FAINT_DB / 10) * level / energies.shape[1] + 1e-10)
    unpadded = energies[loudness >= level * 10 ** (-thresholds.PADDING_DB / 10)]
    noise = np.sort(unpadded.T)[:, int(len(unpadded) * _NOISE_QUANTILE)]
    margin = thresholds.NOISE_MARGIN * min(1.0, len(unpadded) / thresholds.SHORT_CLIP_FRAMES) ** 2
    # Speech is looked for under a lower floor, so that a noisy clip is still checked.
    if _harmonic_frames(energies, faint + noise * (2.5 + margin / 8)) < thresholds.SPEECH_FRAMES:
        return None
    floored: Frames = energies + (faint + noise * margin)
    return floored


@compiled
def _harmonic_frames(energies: Frames, floor: Frames) -> int:
    """The number of frames that have three or more spectral peaks above the floor."""
    frames = 0
    for bands in energies:
        peaks = 0
        for k in range(2, len(bands) - 2):
            around = max(bands[k - 1], bands[k + 1], 1.5 * bands[k - 2], 1.5 * bands[k + 2])
            peaks += bands[k] > max(around, floor[k])
        frames += peaks >= 3
    return frames


def pattern(energies: Frames, *, bands: int, frames: int) -> Frames:
    """Levels in dB, less their moving average over `bands` bands and then over `frames` frames.

    The first average takes away gain and the spectral envelope, and the second whatever is steady.
    """
    levels = np.log10(energies) * np.float32(10)
    levels -= uniform_filter1d(levels, bands, axis=1, mode="nearest")
    levels -= uniform_filter1d(levels, frames, axis=0, mode="nearest")
    return levels
