"""Chooses distortions for a model, and fits a rule to its scores."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.svm import OneClassSVM

from dejavox.oneshot.distortions import SETTINGS, steps
from dejavox.oneshot.rules import (
    PUBLISHED_VARIANTS,
    EarlyStop,
    Linear,
    OneClass,
    Scores,
    published_features,
)
from dejavox.oneshot.stopping import FIRST_LOOK, estimates, replay_often

# A distortion with no chance in it follows a shift, or an attacker could fit to it exactly.
_FIXED = (
    *("quantise 7 bits", "quantise 8 bits", "8-bit FLAC", "MP3", "resample 8 kHz", "clip 30%"),
    *("band 100-4000 Hz", "smooth 5 samples", "first 50%", "first 80%", "reverse", "gate"),
)
POOL = (
    *(f"shift + {name}" if name in _FIXED else name for name in SETTINGS if name != "dither"),
    *(f"shift + {name}" for name in ("cut chunks", "faster tempo", "noise 10 dB")),
    *(f"shuffle 300 ms + {name}" for name in ("gate", "waver", "reverse")),
)
"""The variants that a calibration chooses from. Scores have a column for each, after the first."""

# An attacker who defeats one kind of distortion should still meet others.
_MOST_OF_A_KIND = 3
# Strong, because a corpus has few speakers and neighbouring variants say much the same.
_PENALTY = 20
_SURVIVORS = 0.95
_FOLDS = 5
# Of the false flags that a rule may raise.
_FLOOR_SHARE = 1 / 3
# From the most cautious early stop down to 95% confidence, which no budget of passes may go under.
_STANDARD_ERRORS = np.linspace(4, 1.65, 48).round(2).tolist()
# This many replays put the mean number of passes within a few hundredths.
_REPLAYS = 5_000

Fit = Callable[[Scores], tuple[list[int], Scores]]
"""From genuine scores to some columns, the undistorted one first, and their weights."""


def against(adversarial: Scores, passes: int) -> Fit:
    """Adds, one at a time, the variant that most helps a logistic regression."""

    def fit(genuine: Scores) -> tuple[list[int], Scores]:
        def regress(columns: list[int]) -> tuple[float, Scores]:
            return _regress(genuine[:, columns], adversarial[:, columns])

        columns = _choose(passes, lambda columns: regress(columns)[0])
        return columns, regress(columns)[1]

    return fit


def without_examples(threshold: float, passes: int) -> Fit:
    """Takes the harshest variants that genuine speakers are still recognised through."""

    def fit(genuine: Scores) -> tuple[list[int], Scores]:
        lost = np.maximum(_SURVIVORS - (genuine >= threshold).mean(axis=0), 0)
        columns = _choose(passes, lambda c: (lost[c[-1]], genuine[:, c[-1]].mean()))
        # Halfway between the distorted score, which is low for a weak example, and the drop to it,
        # which is steep for a strong one.
        return columns, np.r_[-0.5, np.full(len(columns) - 1, 1 / (len(columns) - 1))]

    return fit


def fit_linear(fit: Fit, genuine: Scores, speakers: Sequence[str], false_flags: float) -> Linear:
    """The limit comes from speakers left out in turn, since a rule flatters those it has seen."""
    unseen = []
    for seen, left_out in GroupKFold(min(_FOLDS, len({*speakers}))).split(genuine, None, speakers):
        columns, weights = fit(genuine[seen])
        sums = genuine[:, columns] @ weights
        unseen += list((sums[left_out] - sums[seen].mean()) / (sums[seen].std() + 1e-12))
    columns, weights = fit(genuine)
    sums = genuine[:, columns] @ weights
    least = float(
        sums.mean() + sums.std() * lowest(np.array(unseen), false_flags * (1 - _FLOOR_SHARE))
    )
    floor = lowest(genuine[:, 0], false_flags * _FLOOR_SHARE)
    return Linear(tuple(POOL[c - 1] for c in columns[1:]), tuple(weights.tolist()), least, floor)


def with_early_stop(rule: Linear, genuine: Scores, mean_passes: float) -> Linear:
    """Adds the most cautious early stop at which `genuine` takes `mean_passes` on average.

    `genuine` has the rule's own columns. If the whole rule is within the budget, it is kept whole.
    """
    if len(rule.variants) <= FIRST_LOOK or 1 + len(rule.variants) <= mean_passes:
        return rule
    drops = tuple((genuine[:, :1] - genuine[:, 1:]).mean(axis=0).tolist())
    spread = float(np.sqrt(estimates(rule, drops, genuine).var(axis=1, ddof=1).mean()))
    for standard_errors in _STANDARD_ERRORS:
        rule = replace(rule, early_stop=EarlyStop(drops, spread, standard_errors))
        times, rng = 1 + _REPLAYS // len(genuine), np.random.default_rng(0)
        if replay_often(rule, genuine, times, rng).passes.mean() <= mean_passes:
            break
    return rule


def fit_published(genuine: Scores, threshold: float | None) -> OneClass:
    """`genuine` has the columns of `PUBLISHED_VARIANTS`."""
    features = published_features(genuine, threshold)
    gamma = float(1 / (features.shape[1] * features.var() + 1e-12))
    svm = OneClassSVM(nu=0.03, gamma=gamma).fit(features)
    vectors = tuple(map(tuple, svm.support_vectors_.tolist()))
    weights = tuple(svm.dual_coef_[0].tolist())
    return OneClass(PUBLISHED_VARIANTS, threshold, vectors, weights, gamma, float(svm.offset_[0]))


def lowest(values: Scores, share: float) -> float:
    """The limit that `share` of new values are expected to fall under."""
    return float(np.quantile(values, share, method="weibull"))


def _choose(passes: int, cost: Callable[[list[int]], float | tuple[float, float]]) -> list[int]:
    kinds = ["", *(steps(variant)[-1].kind for variant in POOL)]
    columns = [0]
    while len(columns) < passes:
        used = Counter(kinds[c] for c in columns)
        free = [c for c, k in enumerate(kinds) if c not in columns and used[k] < _MOST_OF_A_KIND]
        columns = min(([*columns, c] for c in free), key=cost)
    return columns


def _regress(genuine: Scores, adversarial: Scores) -> tuple[float, Scores]:
    """The penalised loss, and weights on scores. Features are the score and its signed drops."""
    to_features = np.eye(genuine.shape[1])
    to_features[0, 1:] = -1
    to_features /= (genuine @ to_features).std(axis=0) + 1e-9
    features = (np.vstack([genuine, adversarial]) - genuine.mean(axis=0)) @ to_features
    is_genuine = np.arange(len(features)) < len(genuine)
    model = LogisticRegression(C=1 / _PENALTY, class_weight="balanced", solver="newton-cholesky")
    odds = model.fit(features, is_genuine).decision_function(features)
    loss = np.logaddexp(0, -odds[is_genuine]).mean() + np.logaddexp(0, odds[~is_genuine]).mean()
    penalty = _PENALTY * np.square(model.coef_).sum() / len(features)
    return float(loss + penalty), to_features @ model.coef_[0]
