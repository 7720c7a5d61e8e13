"""Distortions that take the quiet parts out of a clip, which is where a perturbation can hide."""

from typing import Any, TypeVar

import numpy as np
import scipy.signal
from numpy.random import Generator

from dejavox.audio import Samples
from dejavox.audio.effects import as_samples

FRAME, HOP = 512, 256

# A frame counts as a pause from about 15 dB under the loud ones.
_PAUSE = 0.03
_TINY = 1e-30

_Array = TypeVar("_Array", bound=Any)


def gate(x: Samples, rng: Generator, level_db: float) -> Samples:
    spectrum = scipy.signal.stft(x, nperseg=FRAME)[2]
    spectrum *= gains(np.abs(spectrum) ** 2, level_db)
    return as_samples(scipy.signal.istft(spectrum)[1][: len(x)])


def bury(x: Samples, rng: Generator, snr_db: float) -> Samples:
    """Adds white noise, that far under the speech between the pauses."""
    frames = np.square(x[: len(x) // HOP * HOP]).reshape(-1, HOP).mean(axis=1)
    level = np.sqrt(frames @ _speech_weights(frames)) * 10 ** (-snr_db / 20)
    return x + rng.standard_normal(len(x), np.float32) * np.float32(level)


def gains(power: _Array, level_db: float) -> _Array:
    """Near 0 for what is far under `level_db` of the speech's mean power, and else near 1.

    `power` has shape (..., bins, frames). It may be a tensor, so that the lab has true gradients.
    """
    frames = power.mean(-2)
    level = (frames * _speech_weights(frames)).sum(-1) * 10 ** (level_db / 10)
    kept: _Array = power / (power + level[..., None, None] + _TINY)
    return kept


def _speech_weights(frames: _Array) -> _Array:
    """For a mean that leaves out the pauses, or added silence would soften the distortion."""
    loud = (frames * frames).sum(-1) / (frames.sum(-1) + _TINY)
    is_speech = frames / (frames + _PAUSE * loud[..., None] + _TINY)
    weights: _Array = is_speech / (is_speech.sum(-1)[..., None] + _TINY)
    return weights
