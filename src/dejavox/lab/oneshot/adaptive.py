"""An attacker who has the model and the calibration, and lacks only the deployment's secret."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import normalize, pad

from dejavox.audio import Samples
from dejavox.lab.oneshot.attacks import Chase, Search, as_sent, gradient
from dejavox.oneshot.distortions import Setting, steps
from dejavox.oneshot.rules import Linear

_VARIANTS_A_STEP = 3
# These only move or drop samples, so a ramp that goes through them shows where each came from.
_MOVERS = ("TimeShift", "DropChunk", "Reorder")
_STRETCHERS = ("TimeScale",)
_BLOCK = 512


def adaptive(rule: Linear, threshold: float, epsilon: float, count: int) -> Search:
    """`count` steps up the rule's own margin, through fresh draws, keeping the score accepted."""
    safe = max(threshold, rule.floor) + 0.04
    own, *weights = rule.weights
    odds = np.abs(weights) / np.abs(weights).sum()
    each = np.sign(weights) * np.abs(weights).sum() / _VARIANTS_A_STEP

    def search(chase: Chase, more_speech: Sequence[list[Samples]], rng: Generator) -> None:
        def score(audio: Tensor) -> Tensor:
            return (chase.model.forward(audio) * chase.targets).sum(dim=1)

        def margin(delta: Tensor) -> Tensor:
            audio = chase.x + delta
            plain = score(audio)
            # The rule counts a high undistorted score against a query, but the verifier needs one.
            total = plain * torch.where(plain > safe, own, abs(own) / 2)
            for index in rng.choice(len(odds), _VARIANTS_A_STEP, p=odds):
                variant = audio
                for setting in steps(rule.variants[index]):
                    variant = through(setting, variant, int(rng.integers(2**32)))
                total = total + float(each[index]) * score(variant)
            return total

        delta, momentum = torch.zeros_like(chase.x), torch.zeros_like(chase.x)
        for size in np.geomspace(epsilon / 3, epsilon / 15, count).tolist():
            momentum = 0.7 * momentum + normalize(gradient(margin, delta))
            step = size * delta.shape[1] ** 0.5 * normalize(momentum)
            delta = (delta + step).clamp(-epsilon, epsilon)
        chase.latest = as_sent(chase.x + delta)

    return search


def through(setting: Setting, batch: Tensor, seed: int) -> Tensor:
    """One draw for the batch. Gradients follow samples that move, or pass straight through."""

    def apply(x: Samples) -> Samples:
        return setting.apply(x, np.random.default_rng(seed))

    length = batch.shape[1]
    ramp = np.arange(1, length + 1, dtype=np.float32)
    if setting.kind in _MOVERS:
        return pad(batch, (1, 0))[:, apply(ramp).astype(int)]
    if setting.kind in _STRETCHERS:
        # Overlap-add picks its blocks by their content. Evenly spaced ones sound much the same.
        at = np.arange(len(apply(np.zeros_like(ramp))))
        starts = (at // _BLOCK * _BLOCK * length / len(at)).astype(int)
        return batch[:, np.minimum(starts + at % _BLOCK, length - 1)]
    made = np.stack([np.resize(apply(x), length) for x in batch.detach().cpu().numpy()])
    return batch + (batch.new_tensor(made) - batch).detach()
