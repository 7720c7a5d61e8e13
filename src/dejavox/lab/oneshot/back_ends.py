"""The back ends of a study. No speaker is scored by one that was fitted on their own speech."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dejavox.lab.oneshot.trials import Claim
from dejavox.oneshot.back_end import BackEnd, fit_back_end
from dejavox.oneshot.distortions import distort
from dejavox.oneshot.fitting import FOLDS, HARSH_POOL
from dejavox.oneshot.models import Embeddings, SpeakerModel


class BackEnds:
    def __init__(self, model: SpeakerModel, seen: Sequence[Claim], seed: int) -> None:
        self._model, self._seen, self._seed = model, seen, seed
        speakers = sorted({claim.person for claim in seen})
        self._folds = {c.enrolments[0]: speakers.index(c.person) % FOLDS for c in seen}
        self._fitted: dict[int | None, BackEnd] = {}

    @property
    def whole(self) -> BackEnd:
        """The back end fitted on every seen speaker, which is the one to deploy."""
        return self._without(None)

    def for_enrolment(self, name: str) -> BackEnd:
        return self._without(self._folds.get(name))

    def _without(self, fold: int | None) -> BackEnd:
        if fold not in self._fitted:
            rows = [n for n, c in enumerate(self._seen) if self._folds[c.enrolments[0]] != fold]
            kept = {variant: table[:, rows] for variant, table in self._embeddings.items()}
            self._fitted[fold] = fit_back_end(kept, [self._seen[n].person for n in rows])
        return self._fitted[fold]

    @cached_property
    def _embeddings(self) -> dict[str, Embeddings]:
        rng = np.random.default_rng(self._seed)

        def draw(variant: str) -> Embeddings:
            return self._model.embed([distort(c.samples, variant, rng) for c in self._seen])

        return {variant: np.stack([draw(variant), draw(variant)]) for variant in HARSH_POOL}
