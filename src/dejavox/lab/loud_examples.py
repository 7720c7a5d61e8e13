"""Adversarial examples as loud as published ones get: from 10 to 23 dB under the speech."""

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from dejavox.audio import Samples, effects
from dejavox.lab.oneshot import attacks, masking
from dejavox.oneshot.models import Differentiable

_SNR_DB = (10, 23)
_PGD_STEPS = 5


def make(
    x: Samples, model: Differentiable, target: NDArray[np.float32], rng: Generator
) -> list[Samples]:
    """Make three examples: by filtering, by masked noise, and by PGD towards `target`."""
    filtered_db, masked_db, pgd_db = rng.uniform(*_SNR_DB, 3)
    return [
        _filtered(x, filtered_db),
        _masked_noise(x, masked_db, rng),
        _pgd(x, pgd_db, model, target),
    ]


def _filtered(x: Samples, snr_db: float) -> Samples:
    """Remove the weakest frequencies, as Kenansville does, until the SNR is down to `snr_db`."""
    spectrum = np.fft.rfft(x)
    order = np.abs(spectrum).argsort()
    removed = np.cumsum(np.abs(spectrum[order]) ** 2)
    spectrum[order[removed < removed[-1] * 10 ** (-snr_db / 10)]] = 0
    return effects.as_samples(np.fft.irfft(spectrum, len(x)))


def _masked_noise(x: Samples, snr_db: float, rng: Generator) -> Samples:
    limit = masking.threshold(torch.from_numpy(x)[None])[0]
    phases = torch.from_numpy(rng.uniform(0, 2 * np.pi, limit.shape).astype(np.float32))
    noise = masking.inverse_stft(torch.polar(limit.sqrt(), phases), len(x)).numpy()
    return effects.as_samples(
        x + noise * (effects.rms(x) / effects.rms(noise) * 10 ** (-snr_db / 20))
    )


def _pgd(x: Samples, snr_db: float, model: Differentiable, target: NDArray[np.float32]) -> Samples:
    clean, towards = (torch.from_numpy(each).to(model.device)[None] for each in (x, target))
    epsilon, delta = effects.rms(x) * 10 ** (-snr_db / 20), torch.zeros_like(clean)
    for _ in range(_PGD_STEPS):
        slope = attacks.gradient(lambda change: model.forward(clean + change) * towards, delta)
        delta = (delta + epsilon / 2 * slope.sign()).clamp(-epsilon, epsilon)
    change = delta[0].cpu().numpy()
    return effects.as_samples(x + change * (epsilon / effects.rms(change)))
