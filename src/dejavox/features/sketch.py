"""The waveform sketch: the phase of a clip's speech, with nothing of its spectrum.

A person can repeat a pitch contour, but not the phase of every pitch period. A copy keeps that
phase through codecs and most rooms. To make the sketch, every bin from 340 to 1,900 Hz of the short
STFT is scaled to the same size. That takes away the formants, and with them the words. What is left
is turned back into a signal at 4 kHz, of which only the sign of each sample is kept.

    <a byte for each frame of the signature> <16 bytes for each frame that has the HAS_SIGNS flag>

A frame's byte holds only flags. Its level is left out, because that would help to guess words.
"""

from typing import TypeAlias

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from dejavox.features import harmonics, short_stft
from dejavox.features.compiled import compiled
from dejavox.features.harmonics import Speech
from dejavox.features.short_stft import ShortSpectra
from dejavox.thresholds import Thresholds

Sketch: TypeAlias = bytes

HAS_SIGNS, UNVOICED, FAINT = 0x80, 0x40, 0x20
SAMPLES_PER_FRAME = 128
SIGN_BYTES = SAMPLES_PER_FRAME // 8

_LOW_BIN, _HIGH_BIN = 11, 62
_HALF = SAMPLES_PER_FRAME // 2
_WINDOW = short_stft.HANN[:: short_stft.WINDOW // SAMPLES_PER_FRAME].copy()
# A bin that is not well above its steady noise, or is very faint, is not raised to full size.
_NOISE_MARGIN, _FAINTEST = 30, 1e-4
_NOISE_QUANTILE = 0.15
# Bins over which the band fades in and out, for a voice that lacks harmonics. Sharp edges ring
# through the gaps between a creak's pulses, which gives a copy the comb of peaks that a repeat has.
TAPER_BINS = 10


def sketch(spectra: ShortSpectra, speech: Speech, thresholds: Thresholds) -> Sketch:
    frames = len(speech.voiced)
    whitened, totals = _whiten(*spectra)
    if speech.lacks_harmonics:
        whitened = _whiten_gently(spectra)
    loudness = totals[1 : 2 * frames : 2] + (totals[: 2 * frames : 2] + totals[2::2][:frames]) / 2
    has_signs = _is_loud(loudness, speech.voiced, thresholds) & ~speech.bursts
    flags = (has_signs * HAS_SIGNS | ~speech.voiced * UNVOICED | speech.faint * FAINT).astype(
        np.uint8
    )
    signs = _signs(scipy.fft.irfft(whitened), np.flatnonzero(has_signs), _WINDOW)
    return flags.tobytes() + np.packbits(signs, bitorder="little").tobytes()


@compiled
def _whiten(
    bins: NDArray[np.complex64], power: NDArray[np.float32], noise: NDArray[np.float32]
) -> tuple[NDArray[np.complex64], NDArray[np.float32]]:
    """Whiten the spectra by scaling each bin from 340 to 1,900 Hz to unit magnitude.

    Returns them as the spectra of a 4 kHz signal, together with each frame's power in that range.
    """
    whitened = np.zeros((len(bins), _HALF + 1), np.complex64)
    totals = np.zeros(len(bins), np.float32)
    for t in range(len(bins)):
        for k in range(_LOW_BIN, _HIGH_BIN):
            totals[t] += power[t, k]
        faint = np.float32(_FAINTEST * totals[t] / (_HIGH_BIN - _LOW_BIN) + 1e-20)
        for k in range(_LOW_BIN, _HIGH_BIN):
            floor = faint + np.float32(_NOISE_MARGIN) * noise[k]
            whitened[t, k] = bins[t, k] * (np.float32(1) / np.sqrt(power[t, k] + floor))
    return whitened, totals


def _whiten_gently(spectra: ShortSpectra) -> NDArray[np.complex64]:
    """Whiten a voice whose pulses may be a frame apart, with a tapered band and a slower gain.

    One frame's power depends on where a pulse falls in it, so the mean of three is used.
    """
    power = np.pad(spectra.power, ((1, 1), (0, 0)))
    mean = np.asarray((power[:-2] + power[1:-1] + power[2:]) / 3, np.float32)
    whitened, _ = _whiten(spectra.bins, mean, spectra.noise)
    bins = np.arange(whitened.shape[1])
    inside = np.minimum(bins - _LOW_BIN + 1, _HIGH_BIN - bins) / (TAPER_BINS + 1)
    whitened *= np.sin(np.pi / 2 * inside.clip(0, 1)) ** 2
    return whitened


@compiled
def _signs(
    pieces: NDArray[np.float32], frames: NDArray[np.intp], window: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Overlap-add the short frames, and return the sign of each sample in `frames`.

    `frames` are indices of signature frames, which span two hops each.
    """
    is_positive = np.empty((len(frames), 2, _HALF), np.bool_)
    for n, t in enumerate(frames):
        for hop in range(2):
            ending, beginning = pieces[2 * t + hop, _HALF:], pieces[2 * t + hop + 1]
            for k in range(_HALF):
                is_positive[n, hop, k] = (
                    ending[k] * window[_HALF + k] + beginning[k] * window[k] > 0
                )
    return is_positive


def _is_loud(
    loudness: NDArray[np.float32], voiced: NDArray[np.bool_], thresholds: Thresholds
) -> NDArray[np.bool_]:
    """Find the frames worth sketching. A quiet frame's signs are only the line's noise."""
    noise = np.sort(loudness)[int(len(loudness) * _NOISE_QUANTILE)]
    level = harmonics.speech_level(loudness, voiced, thresholds)
    quietest = level * 10 ** (-thresholds.sketch_range_db / 10)
    return loudness > max(quietest, 2 * noise)
