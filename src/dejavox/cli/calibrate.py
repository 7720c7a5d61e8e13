"""`dejavox calibrate`: fits the one-shot detector to the user's speaker model."""

import argparse
import math
import time
from pathlib import Path
from typing import get_args

import platformdirs

from dejavox.cli import config
from dejavox.cli.terminal import printable, say
from dejavox.errors import DejavoxError
from dejavox.lab.corpus import read_corpus
from dejavox.lab.oneshot.calibrate import Calibrated, calibrate
from dejavox.lab.oneshot.study import Plan, Study
from dejavox.oneshot.calibration import MOST_PASSES, write_calibration
from dejavox.oneshot.rules import Task
from dejavox.oneshot.stopping import FIRST_LOOK

# The least and the most that each number may be.
_RANGES = {
    "passes": (2, MOST_PASSES),
    "mean_passes": (1 + FIRST_LOOK, MOST_PASSES),
    "false_flags": (0.001, 0.5),
    "seconds": (0.25, 60),
    "trials": (16, 100_000),
    "attempts": (0, 10_000),
    "seed": (0, 2**32),
}


def configure(parser: argparse.ArgumentParser) -> None:
    cache = platformdirs.user_cache_path("dejavox") / "lab"
    add = parser.add_argument
    add("corpus", type=Path, help="genuine speech: a manifest, a TSV, or a folder of speakers")
    add("--model", dest="spec", required=True, metavar="MODEL", help="as run and scan take it")
    add("--out", type=Path, required=True, metavar="FILE", help="FILE.html gets the report")
    add("--task", choices=get_args(Task), default="verification", help="[verification]")
    add("--threshold", type=float, help="the score your verifier accepts [at 1%% false accepts]")
    add("--preset", choices=("fitted", "published"), default="fitted", help="[fitted]")
    for name, about in {
        "passes": "of the model for each query at most, with the fitted preset",
        "mean_passes": "to aim at for a genuine query; as many as --passes never stops early",
        "false_flags": "the share of genuine trials to flag, with the fitted preset",
        "seconds": "of each trial: about as long as your queries",
        "trials": "at most, to fit on, and as many to hold out",
        "attempts": "with each attack; 0 uses genuine trials alone",
        "seed": "of the trials, attacks and distortions",
    }.items():
        default = getattr(Plan, name)
        flag = "--" + name.replace("_", "-")
        add(flag, type=type(default), default=default, metavar="N", help=f"{about} [{default}]")
    add("--cache", type=Path, default=cache, help=f"of adversarial examples [{cache}]")
    config.add_flags(parser, "model_token")


def run(options: argparse.Namespace) -> int:
    for name, (least, most) in _RANGES.items():
        if not least <= getattr(options, name) <= most:
            raise DejavoxError(f"--{name.replace('_', '-')} must be from {least} to {most}.")
    if options.threshold is not None and not math.isfinite(options.threshold):
        raise DejavoxError("--threshold must be a number.")
    # Check the output path first, and not after minutes of work.
    if options.out.is_dir() or not options.out.parent.is_dir():
        raise DejavoxError(f"--out must be a file in a folder that exists, not {options.out}.")
    plan = Plan(
        **{name: getattr(options, name) for name in _RANGES},
        held_out_attempts=options.attempts,
        threshold=options.threshold,
    )
    started = time.monotonic()
    study = Study(
        read_corpus(options.corpus),
        options.spec,
        [options.task],
        plan,
        cache=options.cache,
        progress=lambda step: say(f"{time.monotonic() - started:5.0f} s  {step}"),
        token=config.load(options).model_token,
    )
    result = calibrate(study, options.task, published=options.preset == "published")
    page = options.out.with_name(options.out.name + ".html")
    write_calibration(result.calibration, options.out)
    page.write_text(result.page, encoding="utf-8")
    print(*map(printable, _summary(result, study)), sep="\n")
    if options.threshold is None and result.calibration.threshold is not None:
        say("Queries under this threshold are not checked. Give your verifier's as --threshold.")
    say(f"Wrote {options.out} and {page}.")
    return 0


def _summary(result: Calibrated, study: Study) -> list[str]:
    calibration = result.calibration
    at = "" if calibration.threshold is None else f", at a threshold of {calibration.threshold:.3f}"
    lines = [f"{calibration.model}, for {calibration.task}{at}", f"{'Chosen':<30}    DS    DDS"]
    for row in result.ranking:
        if row["chosen"]:
            dds = "-" if row["dds"] is None else f"{row['dds']:.3f}"
            lines.append(f"  {row['variant']:<28}{row['ds']:6.3f}{dds:>7}")
    lines.append(f"On {study.held_out.speakers} speakers kept out of the fit:")
    for key, label in {
        "passed": "genuine trials passed",
        "weak": "weak examples detected",
        "strong": "strong examples detected",
    }.items():
        if (share := result.held_out[key])["of"]:
            lines.append(f"  {label:<28}{share['rate']:6.1%}  ({share['hits']} of {share['of']})")
    mean, most = result.held_out["mean_passes"], result.held_out["passes"]
    lines.append(f"  {'mean model passes':<28}{mean:6.1f}  (genuine trials; at most {most})")
    if result.held_out["acc_ae"] is None:
        lines.append("  No adversarial examples were tried, so detection is not measured.")
    return lines
