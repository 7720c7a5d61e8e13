"""Fits a rule for one task, measures it on held-out speakers, and shows the result as a page."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dejavox import pages
from dejavox.lab.oneshot.accuracy import accuracy
from dejavox.lab.oneshot.study import FITTED_ON, Study
from dejavox.lab.oneshot.trials import Claim
from dejavox.oneshot.calibration import FORMAT, Calibration
from dejavox.oneshot.distortions import steps
from dejavox.oneshot.rules import Rule, Task, dds, ds


@dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    held_out: dict[str, Any]
    """The rule's results on held-out speakers, as returned by `accuracy`."""
    ranking: list[dict[str, Any]]
    page: str


def calibrate(study: Study, task: Task, *, published: bool) -> Calibrated:
    rule: Rule = study.published(task) if published else study.fitted(task)
    ranking = _ranking(study, task, rule)
    examples = study.examples(study.held_out, FITTED_ON, study.plan.held_out_attempts)
    study.progress("Trying the rule on held-out speakers")
    groups = {
        "genuine": study.genuine(task, study.held_out),
        "weak examples": [e.claim for e in examples if e.reached and e.weak_for],
        "strong examples": [e.claim for e in examples if e.reached and not e.weak_for],
    }
    held_out = accuracy(study, task, rule, study.held_out.genuine, examples)
    calibration = Calibration(
        format=FORMAT,
        model=study.scorer.identity,
        task=task,
        threshold=study.recogniser(task).threshold,
        rule=rule,
        held_out_trials=held_out["passed"]["of"],
        held_out_flagged=held_out["passed"]["of"] - held_out["passed"]["hits"],
        back_end=study.back_ends.whole if study.back_ends and not published else None,
    )
    page = pages.render(
        "calibration.html",
        calibration=calibration,
        held_out=held_out,
        ranking=ranking,
        study=study,
        plot=_plot(study, rule, {name: claims for name, claims in groups.items() if claims}),
    )
    return Calibrated(calibration, held_out, ranking, page)


def _ranking(study: Study, task: Task, rule: Rule) -> list[dict[str, Any]]:
    """Rank the candidate variants by DDS or, with no examples, by DS with the gentlest first."""
    variants = list(dict.fromkeys([*rule.variants, *study.pool]))
    genuine, examples = study.genuine_scores(task, variants), study.example_scores(task, variants)
    separations = [None] * len(variants) if examples is None else dds(genuine, examples).tolist()
    rows = [
        {
            "variant": variant,
            "kind": steps(variant)[-1].kind,
            "ds": float(moved),
            "dds": separation,
            "chosen": variant in rule.variants,
        }
        for variant, moved, separation in zip(
            variants, ds(genuine).mean(0), separations, strict=True
        )
    ]
    return sorted(rows, key=lambda row: (-(row["dds"] or 0), row["ds"]))


def _plot(study: Study, rule: Rule, groups: dict[str, list[Claim]]) -> str:
    figure = pages.new_figure(height=4.2)
    axes = figure.subplots()
    for colour, (name, claims) in enumerate(groups.items()):
        scores = study.scores(claims, rule.variants)[..., 0]
        flagged = study.scores.decide(claims, rule).flagged
        for label, marker, own in (("passed", "o", ~flagged), ("flagged", "x", flagged)):
            plain, distorted = scores[own, 0], np.mean(scores[own, 1:], axis=1)
            shown = f"{name}, {label} ({own.sum()})"
            axes.scatter(plain, distorted, 16, f"C{colour}", marker=marker, alpha=0.7, label=shown)
    axes.set(xlabel="undistorted score", ylabel="mean score under distortion")
    figure.legend(loc="outside right upper", fontsize=9)
    return pages.image(figure)
