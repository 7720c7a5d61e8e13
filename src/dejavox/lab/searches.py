"""Attacks that need less information or fewer queries than FakeBob, or react to the detector.

Each is an `Attack`, or makes one. A query that the detector has refused scores NaN.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.random import Generator as Rng

from dejavox.audio import Samples, effects
from dejavox.lab import disguises
from dejavox.lab.attacks import Attack, Search

# Seven gains in dB, and then a change of speed in percent, which moves the pitch.
_PARAMETERS, _STEP, _REACH = 8, 3.0, 15.0
_BISECTIONS, _DIRECTIONS = 6, 24
_EVER_BOLDER = (
    disguises.nothing,
    disguises.noise,
    disguises.speed,
    disguises.wavering,
    disguises.DISGUISES["heavy mix"],
    disguises.reordering(100),
    disguises.reordering(50),
)


def in_few_parameters(x: Samples, threshold: float, rng: Rng) -> Search:
    """Search over equalisation and pitch, applied to one recording."""
    return _climb(itertools.repeat(x), rng)


def over_new_speech(utterances: Sequence[Samples]) -> Attack:
    """Make an attack that searches over equalisation and pitch, with a new utterance per query."""
    return lambda x, threshold, rng: _climb(utterances, rng)


def keeps_trying(utterances: Sequence[Samples]) -> Attack:
    """Make an impostor who sends unaltered utterances, and so succeeds only by false accepts."""

    def search(x: Samples, threshold: float, rng: Rng) -> Search:
        for utterance in utterances:
            yield utterance[None]

    return search


def along_the_boundary(victims_voice: Samples) -> Attack:
    """Make a HopSkipJump attack (Chen et al. 2020), which needs only decisions.

    It moves an accepted voice towards `x`, along the decision boundary.
    """

    def search(x: Samples, threshold: float, rng: Rng) -> Search:
        accepted = np.resize(victims_voice, len(x))
        for step in itertools.count(1):
            rejected = x
            for _ in range(_BISECTIONS):
                middle = effects.as_samples((accepted + rejected) / 2)
                (score,) = yield middle[None]
                accepted, rejected = (
                    (middle, rejected) if score >= threshold else (accepted, middle)
                )
            distance = effects.rms(accepted - x)
            directions = rng.standard_normal((_DIRECTIONS, len(x)), np.float32)
            votes = (yield accepted + np.float32(distance / 50) * directions) >= threshold
            inwards = (votes - np.clip(votes.mean(), 0.01, 0.99)) @ directions
            for halvings in range(_BISECTIONS):
                length = distance / np.sqrt(step) / 2**halvings / effects.rms(inwards)
                moved = effects.as_samples(accepted + length * inwards)
                if (yield moved[None])[0] >= threshold:
                    accepted = moved
                    break

    return search


def seeing_verdicts(attack: Attack, decoys: Sequence[Samples]) -> Attack:
    """Wrap an attack so that it resends each refused query with a stronger disguise.

    This follows OARS (Feng et al. 2023). The inner attack never sees a refusal.
    """

    def search(x: Samples, threshold: float, rng: Rng) -> Search:
        inner, boldness = attack(x, threshold, rng), 0
        batch = next(inner)
        while True:
            scores = []
            for query in batch:
                while np.isnan(
                    score := (yield _EVER_BOLDER[boldness](query, rng, decoys)[None])[0]
                ):
                    boldness = min(boldness + 1, len(_EVER_BOLDER) - 1)
                scores.append(score)
            try:
                batch = inner.send(np.array(scores, np.float32))
            except StopIteration:
                return

    return search


def _climb(utterances: Iterable[Samples], rng: Rng) -> Search:
    """Hill-climb: try a random step from the best parameters, and keep it if it scores higher."""
    best = tried = np.zeros(_PARAMETERS)
    best_score = -np.inf
    for x in utterances:
        (score,) = yield effects.speed(effects.equalise(x, tried[:-1]), 1 + tried[-1] / 100)[None]
        if score > best_score:
            best, best_score = tried, score
        tried = np.clip(best + rng.normal(0, _STEP, _PARAMETERS), -_REACH, _REACH)
