"""From a query's scores, undistorted and distorted, to a flag."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Task = Literal["verification", "closed-set", "open-set"]
Scores = NDArray[np.float64]
"""Where a rule reads them, of shape (queries, 1 + variants), with the undistorted score first."""

PUBLISHED_VARIANTS = (
    "quantise 7 bits",
    "quantise 8 bits",
    "noise 1 dB",
    "noise 10 dB",
    "room",
    "8-bit FLAC",
    "drop 50-150 chunks",
    "drop 10-15 bands",
)


def ds(scores: Scores) -> Scores:
    """Distortion sensitivity: how far each variant moves the score."""
    return np.abs(scores[:, 1:] - scores[:, :1])


def dds(genuine: Scores, adversarial: Scores) -> Scores:
    """For each variant, how much more sensitive examples are than genuine trials, on average."""
    return np.asarray(ds(adversarial).mean(axis=0) - ds(genuine).mean(axis=0))


def published_features(scores: Scores, threshold: float | None) -> Scores:
    """The paper's 14. As in its authors' code, crossing the threshold adds 1 to a difference."""
    moved = ds(scores)
    if threshold is not None:
        moved += (scores[:, 1:] >= threshold) != (scores[:, :1] >= threshold)
    gaps = np.abs(moved[:, [0, 2]] - moved[:, [1, 3]])
    summary = moved.var(axis=1), np.ptp(moved, axis=1), moved.mean(axis=1), moved.max(axis=1)
    return np.column_stack([moved, gaps, *summary])


class EarlyStop(Struct, frozen=True, forbid_unknown_fields=True):
    """What `stopping.py` needs to pass a query on some of its variants."""

    drops: tuple[float, ...]
    """How far each variant lowers a genuine score, on average."""
    spread: Annotated[float, Meta(ge=0)]
    """The standard deviation among the variants' estimates of one genuine query's margin."""
    standard_errors: Annotated[float, Meta(gt=0)]
    """The estimated margin must be this many above zero."""


class Linear(Struct, frozen=True, tag="linear", forbid_unknown_fields=True):
    """Flags a query whose weighted sum of scores is under `least`, or its own under `floor`."""

    variants: tuple[str, ...]
    weights: tuple[float, ...]
    least: float
    floor: float
    """Some examples are stable under distortion, such as a loud overlay, but barely accepted."""
    early_stop: EarlyStop | None = None
    """Without it, as in format 1, every query is scored under every variant."""
    distorted_floor: float | None = None
    """For the sum without the undistorted score, so that keeping that one low gains nothing."""

    def __post_init__(self) -> None:
        if self.early_stop and len(self.early_stop.drops) != len(self.variants):
            raise ValueError("`drops` needs a number for each variant")

    def limit(self, plain: Scores) -> Scores:
        """What the weighted sum of the distorted scores must reach, for each undistorted one."""
        floor = -np.inf if self.distorted_floor is None else self.distorted_floor
        return np.maximum(self.least - self.weights[0] * plain, floor)

    def margin(self, scores: Scores) -> Scores:
        """Negative for a query to flag."""
        plain, distorted = scores[:, 0], scores[:, 1:] @ np.array(self.weights[1:])
        return np.asarray(np.minimum(distorted - self.limit(plain), plain - self.floor))


class OneClass(Struct, frozen=True, tag="one-class SVM", forbid_unknown_fields=True):
    """The published detector, as its support vectors."""

    variants: tuple[str, ...]
    threshold: float | None
    vectors: tuple[tuple[float, ...], ...]
    weights: tuple[float, ...]
    gamma: float
    least: float

    def margin(self, scores: Scores) -> Scores:
        apart = published_features(scores, self.threshold)[:, None] - np.array(self.vectors)
        near: Scores = np.exp(-self.gamma * np.square(apart).sum(axis=2))
        return np.asarray(near @ np.array(self.weights) - self.least)


Rule = Linear | OneClass
