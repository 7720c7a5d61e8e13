"""The interface that a speaker model must implement, and helpers for implementing it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dejavox.audio import RATE, Samples

if TYPE_CHECKING:
    import torch

Embeddings = NDArray[np.float32]
"""Unit-length rows, of shape (clips, dimensions). A score is the dot product of two rows."""

# Bounds the memory of one pass. On a CPU, larger batches are no faster.
_BATCH_SAMPLES = 48 * RATE
# Convolutional models fail on less than a few frames.
_SHORTEST = RATE // 4


@runtime_checkable
class SpeakerModel(Protocol):
    identity: str
    """An identifier of the model, which changes whenever its weights do."""

    def embed(self, clips: Sequence[Samples]) -> Embeddings: ...


@runtime_checkable
class Differentiable(SpeakerModel, Protocol):
    """A model that white-box attacks can be made against."""

    device: "torch.device"

    def forward(self, batch: "torch.Tensor") -> "torch.Tensor":
        """Embed a batch of shape (clips, samples) on `device`, as `embed` does, with gradients."""


def unit(rows: ArrayLike) -> Embeddings:
    values = np.asarray(rows, np.float32)
    lengths = np.linalg.norm(values, axis=-1, keepdims=True)
    return np.asarray(values / np.maximum(lengths, 1e-12), np.float32)


def centroid(embeddings: Embeddings) -> Embeddings:
    """Average a speaker's embeddings into a unit-length enrolment, of shape (dimensions,)."""
    return unit(embeddings.mean(axis=0))


def in_batches(
    clips: Sequence[Samples], run: Callable[[Samples], ArrayLike], most: int = _BATCH_SAMPLES
) -> Embeddings:
    """Embed clips by calling `run` on equal-length batches, since padding changes an embedding."""
    clips = [x if len(x) >= _SHORTEST else np.pad(x, (0, _SHORTEST - len(x))) for x in clips]
    alike: dict[int, list[int]] = {}
    for index, x in enumerate(clips):
        alike.setdefault(len(x), []).append(index)
    rows: dict[int, Embeddings] = {}
    for length, indices in alike.items():
        size = max(1, most // length)
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            stack = np.stack([clips[index] for index in batch], dtype=np.float32)
            rows.update(zip(batch, unit(run(stack)), strict=True))
    return np.stack([rows[i] for i in range(len(clips))]) if rows else np.empty((0, 0), np.float32)
