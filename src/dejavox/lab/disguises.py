"""Disguises: the transformations that an attacker applies so that no two queries look alike.

A disguise is a function of the query's samples, a generator and speech to use as a decoy. The same
seed gives the same disguise, which is how a pair of queries shares one.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from dejavox.audio import RATE, Samples, effects

Disguise = Callable[[Samples, Generator, Sequence[Samples]], Samples]


def nothing(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return x


def gain(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return x * 10 ** (rng.uniform(-12, 3) / 20)


def padding(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return np.pad(x, rng.integers(0, RATE // 2, 2))


def beep(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return np.concatenate([effects.tone(rng.uniform(400, 3000), 0.1, 0.9), x])


def decoy(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    """Prepend other speech, half as long as the query and equally loud."""
    other = speech[int(rng.integers(len(speech)))]
    start = rng.integers(max(1, len(other) - len(x) // 2))
    other = other[start : start + len(x) // 2]
    return np.concatenate([other * (effects.rms(x) / effects.rms(other)), x])


def speed(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return effects.speed(x, rng.uniform(0.9, 1.1))


def reverberation(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return effects.room(x, rng.uniform(0.2, 0.6), rng, direct_db=rng.uniform(0, 6))


def noise(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return effects.noise(x, 10, rng)


def heavy_noise(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return effects.noise(x, rng.uniform(5, 20), rng)


def equalisation(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return effects.equalise(x, rng.uniform(-9, 9, 7))


def cropping(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    """Crop up to a fifth off each end."""
    front, back = rng.integers(0, len(x) // 5 + 1, 2)
    return x[front : len(x) - back]


def tempo(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return effects.tempo(x, rng.uniform(0.9, 1.1))


def codec(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return effects.through(x, str(rng.choice(list(effects.CODECS))))


def dropouts(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    """Silence one 20 ms packet in twenty."""
    kept = rng.random(len(x) // 320 + 1) > 0.05
    return x * kept.repeat(320)[: len(x)]


def clipping(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    limit = np.abs(x).max() * rng.uniform(0.15, 0.6)
    return effects.as_samples(np.clip(x, -limit, limit))


def babble(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    """Mix in another talker, 10 dB down."""
    other = speech[int(rng.integers(len(speech)))]
    other = np.resize(np.roll(other, rng.integers(len(other))), len(x))
    return effects.as_samples(x + other * (0.316 * effects.rms(x) / effects.rms(other)))


def hum(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    """Add three steady tones, each 10 to 40 dB down."""
    for _ in range(3):
        level = effects.rms(x) * 10 ** (-rng.uniform(10, 40) / 20)
        x = x + np.resize(effects.tone(rng.uniform(150, 3500), len(x) / RATE, level), len(x))
    return x


def shuffling(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    """Cut the clip in three at random points, and shuffle the parts."""
    parts = np.split(x, np.sort(rng.integers(1, len(x), 2)))
    return np.concatenate([parts[i] for i in rng.permutation(3)])


def reordering(piece_ms: int) -> Disguise:
    """Make a disguise that shuffles pieces of `piece_ms`, cut from a new offset each time."""
    length = piece_ms * RATE // 1000

    def reordered(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
        pieces = np.split(x, range(int(rng.integers(length)), len(x), length))
        return np.concatenate([pieces[i] for i in rng.permutation(len(pieces))])

    return reordered


def wavering(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    """Modulate the speed by up to a tenth, between one and four times a second."""
    at = np.arange(len(x))
    swing = np.sin(2 * np.pi * (rng.uniform(1, 4) * at / RATE + rng.random()))
    return effects.as_samples(np.interp(np.cumsum(1 + rng.uniform(0.03, 0.1) * swing), at, x))


def mix(*disguises: Disguise) -> Disguise:
    def mixed(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
        for disguise in disguises:
            x = disguise(x, rng, speech)
        return x

    return mixed


_SINGLE = (
    *(nothing, gain, padding, beep, decoy, speed, reverberation, noise),
    *(equalisation, cropping, tempo, codec, dropouts, clipping, babble, hum, shuffling, wavering),
)
DISGUISES: dict[str, Disguise] = {
    **{disguise.__name__: disguise for disguise in _SINGLE},
    **{f"reordering, {ms} ms": reordering(ms) for ms in (400, 200, 100, 50)},
    "light mix": mix(equalisation, cropping, gain, padding),
    "channel mix": mix(reverberation, equalisation, codec),
    "heavy mix": mix(speed, decoy, reverberation, heavy_noise),
}
