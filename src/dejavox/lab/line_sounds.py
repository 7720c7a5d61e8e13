"""Synthesises the sounds that a telephone line adds to speech, which do not identify a caller.

Each sound is drawn from a generator. The same seed gives the same sound, as a switch or one
customer's PIN would. Its peak is at 1, and `add` sets its level and its place.
"""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.random import Generator

from dejavox.audio import RATE, Samples, effects

LineSound = Callable[[Generator], Samples]

_DTMF_ROWS, _DTMF_COLUMNS = (697, 770, 852, 941), (1209, 1336, 1477)


def dtmf(rng: Generator) -> Samples:
    """Synthesise the DTMF tones of a PIN of four to six digits."""
    on_s, off_s = rng.uniform(0.06, 0.2), rng.uniform(0.05, 0.15)
    keys = [(rng.choice(_DTMF_ROWS), rng.choice(_DTMF_COLUMNS)) for _ in range(rng.integers(4, 7))]
    return _join(part for key in keys for part in (_chord(key, on_s), _pause(off_s)))


def beep(rng: Generator) -> Samples:
    return _chord([rng.uniform(400, 2000)], rng.uniform(0.15, 0.6))


def ringback(rng: Generator) -> Samples:
    """Synthesise two rings, as in North America, Britain or the rest of Europe."""
    ring = _chord([(440, 480), (400, 450), (425,)][rng.integers(3)], rng.uniform(0.4, 1))
    return _join([ring, _pause(rng.uniform(0.2, 0.5)), ring])


def busy(rng: Generator) -> Samples:
    on_s = rng.choice([0.25, 0.5])
    return _join(
        3 * [_chord([(480, 620), (425,), (350, 440)][rng.integers(3)], on_s), _pause(on_s)]
    )


def chime(rng: Generator) -> Samples:
    """Synthesise three struck notes with overtones, each ringing on under the next."""
    t = np.arange(int(0.9 * RATE)) / RATE
    overtones, step = (
        [(1, 2, 3), (1, 2.76, 5.4)][rng.integers(2)],
        int(rng.uniform(0.2, 0.35) * RATE),
    )
    sound = np.zeros(2 * step + len(t))
    for n, hz in enumerate(440 * 2 ** (rng.choice(12, 3, replace=False) / 12)):
        for k, ratio in enumerate(overtones, 1):
            sound[n * step :][: len(t)] += (
                np.sin(2 * np.pi * hz * ratio * t) * np.exp(-5 * k * t) / k
            )
    return _join([sound])


def buzzer(rng: Generator) -> Samples:
    """Synthesise two bursts of a square wave, whose harmonics look like a voice's."""
    hz = rng.uniform(150, 500)
    t = np.arange(int(rng.uniform(0.2, 0.4) * RATE)) / RATE
    buzz = sum(np.sin(2 * np.pi * k * hz * t) / k for k in range(1, int(3800 / hz), 2))
    return _join([np.asarray(buzz), _pause(0.1), np.asarray(buzz)])


def sweep(rng: Generator) -> Samples:
    hz = np.linspace(rng.uniform(400, 900), rng.uniform(1000, 2000), int(0.5 * RATE))
    return _join([np.sin(2 * np.pi * np.cumsum(hz) / RATE)])


def static(rng: Generator) -> Samples:
    """Synthesise clicks, followed by a burst of noise."""
    clicks = np.zeros(int(0.4 * RATE))
    clicks[rng.integers(len(clicks), size=5)] = 4
    return _join([clicks, rng.standard_normal(int(rng.uniform(0.2, 0.6) * RATE))])


LINE_SOUNDS: dict[str, LineSound] = {
    sound.__name__: sound for sound in (dtmf, beep, ringback, busy, chime, buzzer, sweep, static)
}


def add(x: Samples, sound: Samples, level_db: float, rng: Generator) -> Samples:
    """Insert the sound before, after or in the middle of a clip.

    The sound's peak is `level_db` above the clip's peak.
    """
    at = rng.choice([0, 0, len(x), len(x) // 2])
    gap = _pause(rng.choice([0, 0.05, 0.3]))
    scaled = sound * (np.abs(x).max() * 10 ** (level_db / 20))
    mixed = np.concatenate([x[:at], gap, scaled, gap, x[at:]])
    return effects.as_samples(mixed / max(np.abs(mixed).max() / 0.95, 1))


def _chord(frequencies: Iterable[float], seconds: float) -> Samples:
    return _join([np.sum([effects.tone(hz, seconds, 1) for hz in frequencies], axis=0)])


def _pause(seconds: float) -> Samples:
    return np.zeros(int(seconds * RATE), np.float32)


def _join(parts: Iterable[np.typing.NDArray[np.floating]]) -> Samples:
    sound = np.concatenate(list(parts))
    return effects.as_samples(sound / np.abs(sound).max())
