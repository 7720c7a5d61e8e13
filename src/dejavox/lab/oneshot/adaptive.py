"""The adaptive attack, which knows the model and the rule but not the deployment's secret."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import normalize, pad

from dejavox.audio import Samples
from dejavox.lab.oneshot.attacks import Chase, Search, as_sent, gradient
from dejavox.oneshot.distortions import UNDISTORTED, Setting, steps
from dejavox.oneshot.rules import Linear

_VARIANTS_A_STEP = 3
# These only move or drop samples, so a ramp that goes through them shows where each came from.
_MOVERS = ("TimeShift", "DropChunk", "Reorder")
_STRETCHERS = ("TimeScale",)
_BLOCK = 512
# The score wanders a little from step to step, so the attacker aims this far above what it needs.
_SAFETY = 0.02


def adaptive(rule: Linear, threshold: float, snr_db: float, count: int) -> Search:
    """Make an attack that takes `count` gradient steps to raise the rule's own margin.

    Each step draws fresh distortions, and keeps the undistorted score high enough to be accepted.

    The perturbation may put its energy anywhere, which is stronger than a limit on each sample.
    """
    safe = max(threshold, rule.floor) + _SAFETY
    own, *weights = rule.weights
    distorted_floor = -np.inf if rule.distorted_floor is None else rule.distorted_floor
    whole = float(np.abs(weights).sum())
    odds, each = np.abs(weights) / whole, np.sign(weights) * whole / _VARIANTS_A_STEP

    def search(chase: Chase, more_speech: Sequence[list[Samples]], rng: Generator) -> None:
        def margin(delta: Tensor) -> Tensor:
            audio = chase.x + delta
            plain = chase.scores_under(UNDISTORTED, chase.rows, chase.model.forward(audio))
            # A high undistorted score may raise the rule's limit, but the verifier needs one.
            is_counted = rule.least - own * plain >= distorted_floor
            total = plain * torch.where(plain > safe, own * is_counted, whole)
            for index in rng.choice(len(odds), _VARIANTS_A_STEP, p=odds):
                distorted, variant = audio, rule.variants[index]
                for setting in steps(variant):
                    distorted = through(setting, distorted, int(rng.integers(2**32)))
                scores = chase.scores_under(variant, chase.rows, chase.model.forward(distorted))
                total = total + float(each[index]) * scores
            return total

        most = chase.x.norm(dim=1, keepdim=True) * 10 ** (-snr_db / 20)
        delta, momentum = torch.zeros_like(chase.x), torch.zeros_like(chase.x)
        for size in np.geomspace(1 / 3, 1 / 15, count).tolist():
            momentum = 0.7 * momentum + normalize(gradient(margin, delta))
            delta = delta + size * most * normalize(momentum)
            delta = delta * (most / (delta.norm(dim=1, keepdim=True) + 1e-20)).clamp(max=1)
        chase.latest = as_sent(chase.x + delta)

    return search


def through(setting: Setting, batch: Tensor, seed: int) -> Tensor:
    """Apply one draw of a distortion to a whole batch, differentiably.

    Gradients follow samples that move, and pass straight through any other distortion.
    """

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
