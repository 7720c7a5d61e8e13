"""A second STFT, of 32 ms frames every 16 ms, which follows what FBANK's long frames smear."""

from typing import NamedTuple

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from dejavox.features.compiled import compiled
from dejavox.features.fbank import windowed
from dejavox.features.narrowband import RATE, Narrowband

WINDOW = 256
HOP = 128
BIN_HZ = RATE / WINDOW
HANN = np.hanning(WINDOW + 1)[:-1].astype(np.float32)

_TELEPHONE_BINS = 116
# Frames transformed at once: the work stays in the CPU's cache however long the clip is.
_BLOCK = 192
# A bin's steady noise is the power that it stays under for this share of the time.
_NOISE_QUANTILE = 0.15
# That is measured on every fourth frame, which is as good and four times as quick.
_NOISE_STRIDE = 4


class ShortSpectra(NamedTuple):
    """Up to 3,600 Hz. Frame `2t` is centred where FBANK's frame `t` is."""

    bins: NDArray[np.complex64]
    power: NDArray[np.float32]
    """Both have shape (frames, bins)."""
    noise: NDArray[np.float32]
    """Each bin's steady power."""


def short_stft(samples: Narrowband) -> ShortSpectra:
    bins = np.empty((len(samples) // HOP + 3, _TELEPHONE_BINS), np.complex64)
    for start in range(0, len(bins), _BLOCK):
        block = bins[start : start + _BLOCK]
        frames = windowed(samples, HANN, HOP, start, len(block))
        block[:] = scipy.fft.rfft(frames, overwrite_x=True)[:, :_TELEPHONE_BINS]
    power = _power(bins)
    sampled = power[:: _NOISE_STRIDE if len(power) > 16 * _NOISE_STRIDE else 1]
    return ShortSpectra(bins, power, np.sort(sampled.T)[:, int(len(sampled) * _NOISE_QUANTILE)])


@compiled
def sustained_frames(power: NDArray[np.float32], frames: int, range_db: float) -> NDArray[np.bool_]:
    """For each FBANK frame, whether most of it is within that range of its loudest moment."""
    loudness, sustained = np.zeros(len(power), np.float32), np.zeros(frames, np.bool_)
    for t in range(len(power)):
        for k in range(power.shape[1]):
            loudness[t] += power[t, k]
    ratio = 10 ** (-range_db / 10)
    for t in range(frames):
        inside = loudness[max(2 * t - 3, 0) : 2 * t + 4]
        quietest, loud = inside.max() * ratio, 0
        for moment in inside:
            loud += moment >= quietest
        sustained[t] = loud >= 4
    return sustained


@compiled
def _power(bins: NDArray[np.complex64]) -> NDArray[np.float32]:
    return bins.real * bins.real + bins.imag * bins.imag
