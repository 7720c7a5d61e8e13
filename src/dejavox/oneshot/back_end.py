"""Scores distorted audio against a distorted enrolment, by what still tells speakers apart.

A harsh distortion moves every embedding the same way, so that strangers score nearly as well as the
speaker. The back end takes that shared part out. It then shrinks the directions in which one
speaker's embeddings differ, which is within-class covariance normalisation (Hatch et al., 2006).
It shrinks most those that a new draw of the noise moves, since a perturbation moves them cheaply.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from dejavox.oneshot.models import Embeddings

# How many times over the variance between draws counts, beside that between utterances.
_DRAW_WEIGHT = 10
# In all the directions together. This keeps the calibration of a very wide model under 6 MB.
_MOST_NUMBERS = 2**18
_DECIMALS = 5

_Array = TypeVar("_Array", bound=Any)


class BackEnd(Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    centres: dict[str, list[float]]
    """For each variant, the mean embedding of many speakers."""
    directions: list[list[float]]
    """The square of each one's length is the share of it that is taken out of an embedding."""

    def __post_init__(self) -> None:
        widths = {len(row) for row in (*self.centres.values(), *self.directions)}
        if not self.directions or len(widths) > 1:
            raise ValueError("the back end needs directions and centres, all of one length")

    def under(self, variant: str) -> tuple[Embeddings, Embeddings]:
        """The centre and the directions, for `score`."""
        return np.array(self.centres[variant], np.float32), self._matrix

    @cached_property
    def _matrix(self) -> Embeddings:
        return np.array(self.directions, np.float32)


def score(query: _Array, enrolment: _Array, centre: _Array, directions: _Array) -> _Array:
    """A cosine. The arguments may be batches of tensors, so that the lab has true gradients."""

    def projected(embedding: _Array) -> Any:
        row = (embedding - centre)[..., None, :]
        return (row - row @ directions.swapaxes(-1, -2) @ directions)[..., 0, :]

    a, b = projected(query), projected(enrolment)
    cosine: _Array = (a * b).sum(-1) / ((a * a).sum(-1) * (b * b).sum(-1) + 1e-20) ** 0.5
    return cosine


def fit_back_end(embeddings: Mapping[str, Embeddings], speakers: Sequence[str]) -> BackEnd:
    """For each variant, `embeddings` has shape (2 draws, utterances, dimensions)."""
    draws, names = np.array(list(embeddings.values()), np.float64), np.array(speakers)
    table, is_same = draws.mean(axis=1), names[:, None] == names
    by_utterance = table - is_same / is_same.sum(axis=1, keepdims=True) @ table
    by_draw = (draws[:, 0] - draws[:, 1]) * np.sqrt(_DRAW_WEIGHT / 2)
    within = np.vstack([*by_utterance, *by_draw])
    _, spreads, axes = np.linalg.svd(within, full_matrices=False)
    # The mean variance is added to each, since a small corpus makes some seem far too steady.
    mean_variance = np.square(spreads).sum() / table.shape[2] + 1e-20
    kept = np.sqrt(mean_variance / (mean_variance + np.square(spreads)))
    directions = (axes * np.sqrt(1 - kept)[:, None])[: _MOST_NUMBERS // table.shape[2]]
    centres = dict(zip(embeddings, table.mean(axis=1).round(_DECIMALS).tolist(), strict=True))
    return BackEnd(centres, directions.round(_DECIMALS).tolist())
