"""FBANK: mel-band energies of Hann-windowed frames."""

import functools

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dejavox.audio import RATE, Samples
from dejavox.features.compiled import compiled

Frames = NDArray[np.float32]
"""Shape (frames, bands)."""

WINDOW = 2048
HOP = 512
FRAMES_PER_SECOND = RATE / HOP
PAPER_BANDS = 32
TELEPHONE_BANDS = 64

# Frames transformed at once: the work stays in the CPU's cache however long the clip is.
_BLOCK = 32
_HANN = np.hanning(WINDOW + 1)[:-1].astype(np.float32)


def fbank(samples: Samples) -> tuple[Frames, Frames]:
    """Two filter banks over one STFT, of 128 ms frames every 32 ms.

    The first is the paper's: natural logs of 32 bands up to 8 kHz, for whole frames only. The
    second is linear energy in 64 bands from 120 to 3,600 Hz, where telephone and wideband copies
    agree. It has two more frames at each end, which overhang the clip.
    """
    padded = np.zeros(len(samples) + WINDOW, np.float32)
    padded[WINDOW // 2 : -WINDOW // 2] = samples
    frames = sliding_window_view(padded, WINDOW)[::HOP]
    energies = np.empty((len(frames), PAPER_BANDS + TELEPHONE_BANDS), np.float32)
    for start in range(0, len(frames), _BLOCK):
        block = slice(start, start + _BLOCK)
        spectrum = scipy.fft.rfft(frames[block] * _HANN)
        _filter(spectrum.view(np.float32), *_filters(), energies[block])
    overhang = WINDOW // 2 // HOP
    paper = np.log(energies[overhang:-overhang, :PAPER_BANDS] + np.float32(1e-10))
    return paper, energies[:, PAPER_BANDS:].copy()


@functools.cache
def _filters() -> tuple[Frames, NDArray[np.intp]]:
    """Unit-area triangles of shape (bands, bins), and each one's first and last-plus-one bin."""
    banks = (
        _hertz(np.linspace(0, _mel(RATE / 2), PAPER_BANDS + 2)),
        _hertz(np.linspace(_mel(120), _mel(3600), TELEPHONE_BANDS + 2)),
    )
    corners = np.vstack([sliding_window_view(edges, 3) for edges in banks])
    low, centre, high = np.hsplit(corners, 3)
    bins = np.fft.rfftfreq(WINDOW, 1 / RATE)
    slopes = np.minimum((bins - low) / (centre - low), (high - bins) / (high - centre))
    weights = np.maximum(slopes, 0) * 2 / (high - low)
    return weights.astype(np.float32), np.searchsorted(bins, np.hstack([low, high]))


# Slaney's scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
_LOG_STEP = np.log(6.4) / 27


def _mel(hz: float) -> float:
    return hz * 0.015 if hz < 1000 else float(15 + np.log(hz / 1000) / _LOG_STEP)


def _hertz(mel: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(mel < 15, mel / 0.015, 1000 * np.exp((mel - 15) * _LOG_STEP))


@compiled
def _filter(spectrum: Frames, weights: Frames, spans: NDArray[np.intp], out: Frames) -> None:
    """Power, then a sparse product. The dense one would wake BLAS's threads on every query."""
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
