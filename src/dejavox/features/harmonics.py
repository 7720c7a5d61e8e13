"""Speech detection and the harmonic pattern, which is independent of gain and equalisation.

Both belong to the `default` profile.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavox.features.compiled import compiled
from dejavox.features.fbank import Frames
from dejavox.thresholds import DEFAULT, Thresholds

# A band's stationary noise level is estimated as this quantile of its energy over time.
_NOISE_QUANTILE = 0.3
# Voicing is judged up to 2,200 Hz, where the bands are narrow enough to resolve harmonics.
_VOICING_BANDS = 48
# A voice's level is that of its 5th loudest frame, so that a brief shout cannot set it. One word
# may have fewer frames than that, so the level is at most 12 dB below the loudest frame.
_VOICE_RANK, _VOICE_RANGE = 5, 10 ** (-12 / 10)


class Speech(NamedTuple):
    """The speech found in a clip. Each array has an entry for every frame."""

    energies: Frames
    """The FBANK energies plus a floor, which masks faint sounds and stationary noise."""
    level: float
    """The loudness of the speech: the sum of a loud frame's bands."""
    faint: NDArray[np.bool_]
    """Whether each frame is so far below the speech level that it could be an echo."""
    voiced: NDArray[np.bool_]
    bursts: NDArray[np.bool_]
    """Whether each frame is noise louder than the speech. Such frames are masked in `energies`."""


def speech(
    energies: Frames, thresholds: Thresholds = DEFAULT, sustained: NDArray[np.bool_] | bool = True
) -> Speech | None:
    """Find the speech in a clip's FBANK energies, and hide the rest under a floor.

    Returns None for silence, steady noise and tones, which would all match their own kind.
    Only a `sustained` frame can be voiced, because two clicks in one frame look like harmonics.
    """
    loudness = energies.sum(axis=1) + np.float32(1e-20)
    voiced = (_ripple_db(energies) > thresholds.voiced_ripple_db) & sustained
    level = speech_level(loudness, voiced, thresholds)
    bursts = ~voiced & (loudness > level * 10 ** (thresholds.burst_db / 10))
    floor = np.float32(10 ** (-thresholds.faint_db / 10) * level / energies.shape[1] + 1e-10)
    unpadded = energies[loudness >= level * 10 ** (-thresholds.padding_db / 10)]
    noise = np.sort(unpadded.T)[:, int(len(unpadded) * _NOISE_QUANTILE)]
    margin = thresholds.noise_margin * min(1.0, len(unpadded) / thresholds.short_clip_frames) ** 2
    if bursts.any():
        energies = energies * ~bursts[:, None]
    # Speech is looked for under a lower floor, so that a noisy clip is still checked.
    if _harmonic_frames(energies, floor + noise * (2.5 + margin / 8)) < thresholds.speech_frames:
        return None
    faint = loudness < _voice_level(loudness[voiced], level) * 10 ** (-thresholds.echo_db / 10)
    return Speech(energies + (floor + noise * margin), float(level), faint, voiced, bursts)


def speech_level(
    loudness: NDArray[np.float32], voiced: NDArray[np.bool_], thresholds: Thresholds
) -> np.float32:
    """Estimate the speech level as the loudness of one of the loudest frames.

    It is capped at the loudness of the loudest voiced frame, if there is one.
    """
    rank = min(thresholds.reference_rank, len(loudness) // 3 + 1)
    level: np.float32 = np.sort(loudness)[-rank]
    return min(level, loudness[voiced].max()) if voiced.any() else level


def _voice_level(voiced_loudness: NDArray[np.float32], level: np.float32) -> np.float32:
    loudest = np.sort(voiced_loudness)[-_VOICE_RANK:]
    return max(loudest[0], loudest[-1] * _VOICE_RANGE) if len(loudest) else level


def _ripple_db(energies: Frames) -> NDArray[np.float32]:
    """Measure each frame's spectral ripple: how far its bands deviate from their neighbours.

    Harmonics make the ripple large.
    """
    low = energies[:, :_VOICING_BANDS]
    levels = np.log10(low + (np.float32(1e-5) * low.max(axis=1, keepdims=True) + np.float32(1e-10)))
    return _ripple_of(levels)


@compiled
def _ripple_of(logs: Frames) -> NDArray[np.float32]:
    ripple = np.abs(_less_envelope(logs, 7)).sum(axis=1) * np.float32(10 / logs.shape[1])
    return _moving_average(ripple.reshape(-1, 1), 3)[:, 0]


@compiled
def _harmonic_frames(energies: Frames, floor: Frames) -> int:
    """Count the frames that have three or more spectral peaks above the floor."""
    frames = 0
    for bands in energies:
        peaks = 0
        for k in range(2, len(bands) - 2):
            around = max(bands[k - 1], bands[k + 1], 1.5 * bands[k - 2], 1.5 * bands[k + 2])
            peaks += bands[k] > max(around, floor[k])
        frames += peaks >= 3
    return frames


def pattern(energies: Frames, *, bands: int, frames: int) -> Frames:
    """Compute the harmonic pattern: the levels in dB, detrended in frequency and then in time.

    Subtracting a moving average over `bands` bands removes gain and the spectral envelope.
    Subtracting one over `frames` frames then removes whatever is stationary.
    """
    return _detrended(np.log10(energies), bands, frames)


@compiled
def _detrended(logs: Frames, bands: int, frames: int) -> Frames:
    levels = np.float32(10) * _less_envelope(logs, bands)
    levels -= _moving_average(levels, frames)
    return levels


@compiled
def _less_envelope(levels: Frames, bands: int) -> Frames:
    averages, less = _moving_average(levels.T.copy(), bands), np.empty_like(levels)
    for t in range(len(levels)):
        for k in range(levels.shape[1]):
            less[t, k] = levels[t, k] - averages[k, t]
    return less


@compiled
def _moving_average(rows: Frames, size: int) -> Frames:
    """Compute a centred moving average over `size` rows, where `size` is odd.

    The first and last rows are repeated beyond the ends.
    """
    last, averages, sums = len(rows) - 1, np.empty_like(rows), np.zeros(rows.shape[1])
    for t in range(-size, len(rows)):
        entering = rows[min(max(t + size // 2, 0), last)]
        leaving = rows[max(t - size // 2 - 1, 0)]
        for k in range(len(sums)):
            sums[k] += np.float64(entering[k]) - (t > -1) * np.float64(leaving[k])
        if t >= 0:
            for k in range(len(sums)):
                averages[t, k] = sums[k] / size
    return averages
