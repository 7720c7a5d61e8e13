"""Fits a rule for one task, measures it on held-out speakers, and shows the result as a page."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dejavox import pages
from dejavox.lab.oneshot.accuracy import Defence, accuracy
from dejavox.lab.oneshot.study import FITTED_ON, Study
from dejavox.oneshot.calibration import Calibration
from dejavox.oneshot.distortions import steps
from dejavox.oneshot.fitting import POOL
from dejavox.oneshot.rules import Rule, Scores, Task, dds, ds


@dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    held_out: dict[str, Any]
    """As `accuracy` gives it."""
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
    held_out = accuracy(study, task, Defence.of(rule), study.held_out.genuine, examples)
    calibration = Calibration(
        format="dejavox calibration 1",
        model=study.scorer.identity,
        task=task,
        threshold=study.recogniser(task).threshold,
        rule=rule,
        held_out_trials=held_out["passed"]["of"],
        held_out_flagged=held_out["passed"]["of"] - held_out["passed"]["hits"],
    )
    scores = {name: study.scores(own, rule.variants)[..., 0] for name, own in groups.items() if own}
    page = pages.render(
        "calibration.html",
        calibration=calibration,
        held_out=held_out,
        ranking=ranking,
        study=study,
        plot=_plot(rule, scores),
    )
    return Calibrated(calibration, held_out, ranking, page)


def _ranking(study: Study, task: Task, rule: Rule) -> list[dict[str, Any]]:
    """By DDS. With no examples there is none, and the gentlest come first."""
    variants = list(dict.fromkeys([*rule.variants, *POOL]))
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


def _plot(rule: Rule, groups: dict[str, Scores]) -> str:
    figure = pages.new_figure(height=4.2)
    axes = figure.subplots()
    for colour, (name, scores) in enumerate(groups.items()):
        flagged = rule.margin(scores) < 0
        for label, marker, own in (("passed", "o", ~flagged), ("flagged", "x", flagged)):
            plain, distorted = scores[own, 0], np.mean(scores[own, 1:], axis=1)
            shown = f"{name}, {label} ({own.sum()})"
            axes.scatter(plain, distorted, 16, f"C{colour}", marker=marker, alpha=0.7, label=shown)
    axes.set(xlabel="undistorted score", ylabel="mean score under distortion")
    figure.legend(loc="outside right upper", fontsize=9)
    return pages.image(figure)
