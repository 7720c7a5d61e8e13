"""Scores distorted audio against a distorted enrolment, by what still tells speakers apart.

A harsh distortion moves every embedding the same way, so that strangers score nearly as well as the
speaker. The back end takes that shared part out. It then shrinks the directions in which one
speaker's embeddings differ, which is within-class covariance normalisation (Hatch et al., 2006).
Those include the directions that added noise moves most, and so the cheapest ones for an attacker.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from dejavox.oneshot.models import Embeddings

# A few hundred trials show no more directions than this.
_DIRECTIONS = 64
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
    """`embeddings` has, for each variant, a row for each utterance in `speakers`."""
    table, names = np.array(list(embeddings.values()), np.float64), np.array(speakers)
    is_same = names[:, None] == names
    within = np.vstack([*(table - is_same / is_same.sum(axis=1, keepdims=True) @ table)])
    _, spreads, axes = np.linalg.svd(within, full_matrices=False)
    # The mean variance is added to each, since a small corpus makes some seem far too steady.
    mean_variance = np.square(spreads).sum() / table.shape[2] + 1e-20
    kept = np.sqrt(mean_variance / (mean_variance + np.square(spreads)))
    directions = (axes * np.sqrt(1 - kept)[:, None])[:_DIRECTIONS]
    centres = dict(zip(embeddings, table.mean(axis=1).round(_DECIMALS).tolist(), strict=True))
    return BackEnd(centres, directions.round(_DECIMALS).tolist())
