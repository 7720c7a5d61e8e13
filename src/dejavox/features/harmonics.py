"""The `default` profile's view of a clip: its harmonic pattern, free of gain and equalisation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavox.features.compiled import compiled
from dejavox.features.fbank import Frames
from dejavox.thresholds import DEFAULT, Thresholds

# A band's steady noise is the level that it stays under for this share of the time.
_NOISE_QUANTILE = 0.3
# Voicing is judged up to 2,200 Hz, where the bands are narrow enough to part a voice's harmonics.
_VOICING_BANDS = 48
# A voice is as loud as its 5th loudest frame, which a yelp cannot set. One word may have fewer
# frames than that, so it is also taken to be within 12 dB of its loudest.
_VOICE_RANK, _VOICE_RANGE = 5, 10 ** (-12 / 10)


class Speech(NamedTuple):
    """Each array has an entry for every frame."""

    energies: Frames
    """With a floor added, which hides whatever is faint or is steady noise."""
    level: float
    """The loudness of the speech: the sum of a loud frame's bands."""
    faint: NDArray[np.bool_]
    """As far under the speech as an echo is."""
    voiced: NDArray[np.bool_]
    bursts: NDArray[np.bool_]
    """Noise that is louder than the speech. It has been taken out of `energies`."""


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
    """The loudness of one of the loudest frames, but no more than that of a voiced one."""
    rank = min(thresholds.reference_rank, len(loudness) // 3 + 1)
    level: np.float32 = np.sort(loudness)[-rank]
    return min(level, loudness[voiced].max()) if voiced.any() else level


def _voice_level(voiced_loudness: NDArray[np.float32], level: np.float32) -> np.float32:
    loudest = np.sort(voiced_loudness)[-_VOICE_RANK:]
    return max(loudest[0], loudest[-1] * _VOICE_RANGE) if len(loudest) else level


def _ripple_db(energies: Frames) -> NDArray[np.float32]:
    """For each frame, how far its bands stand from their neighbours. Harmonics make that large."""
    low = energies[:, :_VOICING_BANDS]
    levels = np.log10(low + (np.float32(1e-5) * low.max(axis=1, keepdims=True) + np.float32(1e-10)))
    return _ripple_of(levels)


@compiled
def _ripple_of(logs: Frames) -> NDArray[np.float32]:
    ripple = np.abs(_less_envelope(logs, 7)).sum(axis=1) * np.float32(10 / logs.shape[1])
    return _moving_average(ripple.reshape(-1, 1), 3)[:, 0]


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
    """Over an odd number of rows, with the first and the last repeated beyond the ends."""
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
