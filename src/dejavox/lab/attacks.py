"""Query attacks, with their authors' default settings. Amplitudes are on a scale of ±1.

An attack is a generator: it yields a batch of queries, and is sent the model's scores for them.
"""

from collections.abc import Callable, Generator

import numpy as np
from numpy.random import Generator as Rng
from numpy.typing import NDArray

from dejavox.audio import Samples

Batch = NDArray[np.float32]
"""A batch of queries, of shape (queries, samples)."""
Search = Generator[Batch, NDArray[np.float32], None]
Attack = Callable[[Samples, float, Rng], Search]
"""A function that starts a search, given the recording, the verifier's threshold and an RNG."""

_EPSILON = 0.002


def fakebob(x: Samples, threshold: float, rng: Rng) -> Search:
    """Run FakeBob (Chen et al. 2021): sign steps along a gradient from 25 antithetic pairs."""
    sigma, pairs, momentum, step = 0.001, 25, 0.9, 0.001
    current, gradient = x, np.zeros_like(x)
    recent: list[float] = []
    for _ in range(1_000):
        noise = rng.standard_normal((pairs, len(x)), np.float32)
        probes = np.stack([noise, -noise], axis=1).reshape(2 * pairs, -1)
        scores = yield np.vstack([current + np.float32(sigma) * probes, current])
        if scores[-1] >= threshold:
            return
        estimate = (scores[:-1:2] - scores[1::2]) @ noise / (2 * pairs * sigma)
        gradient = momentum * gradient + (1 - momentum) * estimate
        recent = [*recent, float(scores[-1])][-5:]
        if len(recent) == 5 and recent[-1] < recent[0]:
            step, recent = max(step / 2, 1e-6), []
        current = np.clip(current + step * np.sign(gradient), x - _EPSILON, x + _EPSILON)


def genetic(x: Samples, threshold: float, rng: Rng) -> Search:
    """Run the genetic attack (Alzantot et al. 2018), with a population of 20.

    The best two are sent again unchanged. Cosine scores in one generation differ by far less than
    the published temperature, which would pick parents at random. So the temperature is never above
    their spread.
    """
    size, elite, temperature, chance, reach = 20, 2, 0.01, 0.0005, 256 / 32768

    def mutate(children: Batch) -> Batch:
        hit = rng.random(children.shape, np.float32) < chance
        children[hit] += rng.uniform(-reach, reach, int(hit.sum()))
        return children

    population = mutate(np.tile(x, (size, 1)))
    for _ in range(200):
        scores = yield population
        if scores.max() >= threshold:
            return
        spread = np.clip(scores.std(), 1e-9, temperature)
        fitness = np.exp((scores - scores.max()).astype(float) / spread)
        mothers, fathers = population[
            rng.choice(size, (2, size - elite), p=fitness / fitness.sum())
        ]
        children = np.where(rng.random(mothers.shape, np.float32) < 0.5, mothers, fathers)
        population = np.vstack([population[np.argsort(scores)[-elite:]], mutate(children)])


def siren(x: Samples, threshold: float, rng: Rng) -> Search:
    """Run SirenAttack (Du et al. 2020): particle swarm optimisation with 25 particles."""
    size, pull, rounds = 25, np.float32(1.4961), 300
    position = rng.uniform(-_EPSILON, _EPSILON, (size, len(x))).astype(np.float32)
    velocity = rng.uniform(-_EPSILON, _EPSILON, position.shape).astype(np.float32)
    best, best_scores = position.copy(), np.full(size, -np.inf)
    for inertia in np.linspace(0.9, 0.1, rounds, dtype=np.float32):
        scores = yield x + position
        if scores.max() >= threshold:
            return
        better = scores > best_scores
        best[better], best_scores[better] = position[better], scores[better]
        own, shared = pull * rng.random((2, *position.shape), np.float32)
        leader = best[best_scores.argmax()]
        velocity = inertia * velocity + own * (best - position) + shared * (leader - position)
        position = np.clip(position + velocity, -_EPSILON, _EPSILON)


def kenansville(x: Samples, threshold: float, rng: Rng) -> Search:
    """Run Kenansville (Abdullah et al. 2021): bisect for the least damage that is rejected.

    It uses only the verifier's decisions. It evades recognition where the others impersonate, so
    its recording must be the enrolled speaker's.
    """
    spectrum = np.fft.rfft(x)
    accepted, rejected = 0.0, float(np.abs(spectrum).max())
    for _ in range(15):
        cut = (accepted + rejected) / 2
        damaged = np.fft.irfft(np.where(np.abs(spectrum) < cut, 0, spectrum), len(x))
        scores = yield damaged[None].astype(np.float32)
        accepted, rejected = (cut, rejected) if scores[0] >= threshold else (accepted, cut)


ATTACKS: dict[str, Attack] = {
    "FakeBob": fakebob,
    "genetic": genetic,
    "SirenAttack": siren,
    "Kenansville": kenansville,
}
