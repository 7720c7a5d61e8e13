"""Changes to a recording's timing, pitch or phase, which a replayer or the line can make."""

import numpy as np
import scipy.signal
from numpy.random import Generator

from dejavox.audio import RATE, Samples, effects

_PACKET = RATE // 50


def _either_way(size: float, rng: Generator) -> float:
    return float((1 + size) ** rng.choice([-1, 1]))


def drift(x: Samples, rng: Generator) -> Samples:
    """Change the speed by 0.05 to 0.5%, as a sound card's clock does. Nobody can hear it."""
    return effects.speed(x, _either_way(10 ** rng.uniform(-3.3, -2.3), rng))


def speed(x: Samples, rng: Generator) -> Samples:
    """Change the speed, and with it the pitch, by 0.5 to 10%."""
    return effects.speed(x, _either_way(rng.uniform(0.005, 0.1), rng))


def tempo(x: Samples, rng: Generator) -> Samples:
    """Change the tempo by 1 to 10%, at the same pitch."""
    return effects.tempo(x, _either_way(rng.uniform(0.01, 0.1), rng))


def pitch(x: Samples, rng: Generator) -> Samples:
    """Change the pitch by a tenth of a semitone to a whole one, at the same tempo."""
    factor = _either_way(rng.uniform(0.006, 0.06), rng)
    return effects.tempo(effects.speed(x, factor), 1 / factor)


def new_phase(x: Samples, rng: Generator) -> Samples:
    """Keep the spectrogram and invent its phase, by 30 rounds of Griffin and Lim's method."""
    stft = scipy.signal.ShortTimeFFT(scipy.signal.windows.hann(512, sym=False), 128, RATE)
    sizes = np.abs(stft.stft(x))
    phases = 2 * np.pi * rng.random(sizes.shape)
    for _ in range(30):
        made = stft.istft(sizes * np.exp(1j * phases), k1=len(x))
        phases = np.angle(stft.stft(made))
    return effects.as_samples(made)


def slips(x: Samples, rng: Generator) -> Samples:
    """Drop or repeat two 20 ms packets a second, as a jitter buffer does."""
    packets = np.split(x, range(_PACKET, len(x), _PACKET))
    times = rng.choice([0, 1, 2], len(packets), p=[0.03, 0.96, 0.01])
    return np.concatenate([each for each, n in zip(packets, times, strict=True) for _ in range(n)])


def cut_pauses(x: Samples, rng: Generator) -> Samples:
    """Drop 20 ms packets that are 25 dB under the loudest, as a voice activity detector does."""
    packets = x[: len(x) - len(x) % _PACKET].reshape(-1, _PACKET)
    power = np.square(packets).mean(axis=1)
    return effects.as_samples(packets[power > power.max() * 10**-2.5].ravel())


CHANGES = {
    "a drifting clock": drift,
    "a new speed": speed,
    "a new tempo": tempo,
    "a new pitch": pitch,
    "a new phase": new_phase,
    "a jitter buffer": slips,
    "cut pauses": cut_pauses,
}
