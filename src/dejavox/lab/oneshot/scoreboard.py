"""Caches the scores of claims under distortions, so that every detector shares them."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from dejavox.errors import DejavoxError
from dejavox.lab.oneshot.trials import Claim
from dejavox.oneshot.distortions import UNDISTORTED, distort
from dejavox.oneshot.rules import Rule, Scores
from dejavox.oneshot.scoring import Scorer, SpeakerScore
from dejavox.oneshot.stopping import Decisions, draw_order, replay

_BATCH = 128


class Scoreboard:
    def __init__(self, scorer: Scorer, seed: int) -> None:
        self._scorer, self._seed = scorer, seed
        self._known: dict[tuple[Claim, str, int], list[float]] = {}

    def __call__(self, claims: Sequence[Claim], variants: Sequence[str] = ()) -> Scores:
        """Score claims under variants, in shape (claims, 1 + variants, enrolments).

        A variant that is listed again gets a new random draw.
        """
        seen: Counter[str] = Counter()
        columns = []
        for variant in (UNDISTORTED, *variants):
            columns.append((variant, seen[variant]))
            seen[variant] += 1
        cells = [(claim, *column) for claim in claims for column in columns]
        missing = [cell for cell in cells if cell not in self._known]
        for start in range(0, len(missing), _BATCH):
            self._score(missing[start : start + _BATCH])
        shape = len(claims), len(columns), -1 if claims else 1
        return np.reshape([self._known[cell] for cell in cells], shape)

    def decide(self, claims: Sequence[Claim], rule: Rule) -> Decisions:
        """Apply the rule as a deployment would, with one order of the variants for each claim."""
        orders = [draw_order(rule, self._rng(claim, "order", 0)) for claim in claims]
        return replay(rule, self(claims, rule.variants)[..., 0], np.array(orders))

    def _rng(self, claim: Claim, purpose: str, draw: int) -> Generator:
        key = hashlib.sha256(repr((self._seed, claim.name, purpose, draw)).encode()).digest()
        return np.random.default_rng(int.from_bytes(key))

    def _score(self, cells: list[tuple[Claim, str, int]]) -> None:
        asked, variants = [], []
        for claim, variant, draw in cells:
            x = distort(claim.samples, variant, self._rng(claim, variant, draw))
            asked += [(x, enrolment) for enrolment in claim.enrolments]
            variants += [variant] * len(claim.enrolments)
        scores = iter(scores_of(self._scorer.score(asked, variants)))
        for cell in cells:
            self._known[cell] = [next(scores) for _ in cell[0].enrolments]


def scores_of(matches: list[SpeakerScore | None]) -> list[float]:
    scores = [match.score for match in matches if match]
    if len(scores) < len(matches):
        raise DejavoxError("Each speaker of the corpus must be enrolled at the service, by name.")
    if not np.isfinite(scores).all():
        raise DejavoxError("The model gave a score that is not a number.")
    return scores
