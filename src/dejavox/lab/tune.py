"""Thresholds for a chosen false-alert rate, from genuine traffic, and their cost in detection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dejavox.lab import evasion
from dejavox.lab.bench import Bench, LabFingerprinter, Variant
from dejavox.lab.material import Material
from dejavox.oneshot.calibration import rate_at_most
from dejavox.rules import Rules
from dejavox_schemas.finding import Kind
from dejavox_schemas.internal import Fingerprint

# Multiples of the thresholds in force. The larger the step, the fewer the alerts.
_STEPS = (0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0)
_COSTED = ("nothing", "padding", "noise", "reverberation", "speed")


@dataclass(frozen=True)
class Rung:
    step: float
    rules: Rules
    findings: int
    bound: float
    """An upper bound on false findings per query."""


def ladder(
    traffic: Sequence[Fingerprint], rules: Rules, progress: Callable[[], object]
) -> list[Rung]:
    """Count the false findings in genuine traffic at each multiple of the thresholds.

    Every probing finding counts as false. Replays do not depend on a threshold. The traffic may
    hold late results among its queries.
    """
    rungs, queries = [], sum(fingerprint.outcome == "scored" for fingerprint in traffic)
    for step in _STEPS:
        stepped = rules.with_thresholds(
            match_score=round(rules.thresholds.match_score * step),
            close_score=round(rules.thresholds.close_score * step),
            paper_distance=round(rules.thresholds.paper_distance / step, 2),
        )
        bench = Bench(stepped)
        for fingerprint in traffic:
            bench.show(fingerprint)
        findings = sum(finding.kind is Kind.PROBING for finding in bench.findings())
        rungs.append(Rung(step, stepped, findings, rate_at_most(findings, queries)))
        progress()
    return rungs


def choose(rungs: list[Rung], rate: float) -> Rung:
    """Choose the most sensitive rung that, with all above it, is shown to meet the rate.

    A sample too small to show that is no reason to lower the thresholds. They then rise only as
    far as it takes to stop the findings that it can stop.
    """
    for n, rung in enumerate(rungs):
        if all(higher.bound <= rate for higher in rungs[n:]):
            return rung
    return min((rung for rung in rungs if rung.step >= 1), key=lambda rung: rung.findings)


def cost(speech: Material, before: Rules, after: Rules) -> dict[str, dict[str, dict[str, Any]]]:
    """Measure detection of FakeBob on the user's clips, by disguise, under both sets of rules."""
    fingerprinter, variants = (
        LabFingerprinter(before, 0),
        [Variant("before", before), Variant("after", after)],
    )
    return {
        name: evasion.measure(
            evasion.Scenario(name, name),
            speech,
            (),
            fingerprinter,
            variants,
            rotating=False,
            seed=0,
        )
        for name in _COSTED
    }
