"""FBANK: mel-band energies of Hann-windowed frames."""

import functools

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dejavox.audio import RATE, Samples
from dejavox.features.compiled import compiled
from dejavox.features.narrowband import Narrowband, narrowband

Frames = NDArray[np.float32]
"""A value for each frame and band, with shape (frames, bands)."""

WINDOW = 2048
HOP = 512
FRAMES_PER_SECOND = RATE / HOP
PAPER_BANDS = 32
TELEPHONE_BANDS = 64
_TELEPHONE_HZ = 120, 3600

# Frames transformed at once: the work stays in the CPU's cache however long the clip is.
_BLOCK = 48
_OVERHANG_FRAMES = WINDOW // 2 // HOP
_HANN = np.hanning(WINDOW + 1)[:-1].astype(np.float32)
_NARROWBAND_HANN = _HANN[::2].copy()


def fbank(samples: Samples) -> Frames:
    return telephone_fbank(narrowband(samples))


def telephone_fbank(samples: Narrowband) -> Frames:
    """Compute linear energies in 64 mel bands from 120 to 3,600 Hz.

    Telephone and wideband copies agree in that range. Frames are 128 ms long and 32 ms apart. The
    first two and the last two extend beyond the ends of the clip.
    """
    return _energies(samples, _NARROWBAND_HANN, *_filters(*_TELEPHONE_HZ, TELEPHONE_BANDS))


def telephone_centres_hz() -> NDArray[np.float64]:
    return _edges(*_TELEPHONE_HZ, TELEPHONE_BANDS)[1:-1]


def paper_fbank(samples: Samples) -> Frames:
    """Compute the paper's FBANK: natural logs of 32 bands up to 8 kHz, for whole frames only."""
    energies = _energies(samples, _HANN, *_filters(0, RATE / 2, PAPER_BANDS))
    logs: Frames = np.log(energies[_OVERHANG_FRAMES:-_OVERHANG_FRAMES] + np.float32(1e-10))
    return logs


def _energies(
    samples: Samples, window: Samples, weights: Frames, spans: NDArray[np.intp]
) -> Frames:
    hop = len(window) * HOP // WINDOW
    energies = np.empty((len(samples) // hop + 1, len(weights)), np.float32)
    for start in range(0, len(energies), _BLOCK):
        block = energies[start : start + _BLOCK]
        frames = windowed(samples, window, hop, start, len(block))
        _filter(scipy.fft.rfft(frames, overwrite_x=True).view(np.float32), weights, spans, block)
    return energies


@compiled
def windowed(samples: Samples, window: Samples, hop: int, first: int, count: int) -> Frames:
    """Cut `count` windowed frames from the samples, starting at frame `first`.

    Frame `t` is centred on sample `t * hop`.
    """
    frames = np.empty((count, len(window)), np.float32)
    for t in range(count):
        start = (first + t) * hop - len(window) // 2
        low = min(max(-start, 0), len(window))
        high = max(min(len(samples) - start, len(window)), low)
        frames[t, :low], frames[t, high:] = 0, 0
        out, part, weights = frames[t, low:high], samples[start + low :], window[low:]
        for k in range(len(out)):
            out[k] = part[k] * weights[k]
    return frames


@functools.cache
def _filters(low_hz: float, high_hz: float, bands: int) -> tuple[Frames, NDArray[np.intp]]:
    """Build the mel filter bank.

    Returns unit-area triangular filters of shape (bands, bins), and each filter's start and stop
    bin (the stop is exclusive).
    """
    low, centre, high = np.hsplit(sliding_window_view(_edges(low_hz, high_hz, bands), 3), 3)
    bins = np.fft.rfftfreq(WINDOW, 1 / RATE)
    spans = np.searchsorted(bins, np.hstack([low, high]))
    bins = bins[: spans.max()]
    slopes = np.minimum((bins - low) / (centre - low), (high - bins) / (high - centre))
    return (np.maximum(slopes, 0) * 2 / (high - low)).astype(np.float32), spans


def _edges(low_hz: float, high_hz: float, bands: int) -> NDArray[np.float64]:
    return _hertz(np.linspace(_mel(low_hz), _mel(high_hz), bands + 2))


# Slaney's scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
_LOG_STEP = np.log(6.4) / 27


def _mel(hz: float) -> float:
    return hz * 0.015 if hz < 1000 else float(15 + np.log(hz / 1000) / _LOG_STEP)


def _hertz(mel: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(mel < 15, mel / 0.015, 1000 * np.exp((mel - 15) * _LOG_STEP))


@compiled
def _filter(spectrum: Frames, weights: Frames, spans: NDArray[np.intp], out: Frames) -> None:
    """Apply the mel filters to each frame's power spectrum, writing the energies to `out`.

    The matrix product is sparse, because a dense one would wake BLAS's threads on every query.
    """
    power = np.empty(weights.shape[1], np.float32)
    for t in range(len(spectrum)):
        parts = spectrum[t]
        for k in range(len(power)):
            power[k] = parts[2 * k] * parts[2 * k] + parts[2 * k + 1] * parts[2 * k + 1]
        for band in range(len(weights)):
            total = np.float32(0)
            for k in range(np.uintp(spans[band, 0]), np.uintp(spans[band, 1])):
                total += weights[band, k] * power[k]
            out[t, band] = total
