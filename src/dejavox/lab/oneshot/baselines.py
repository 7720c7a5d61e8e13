"""The baselines for FraudWhistler and LSH-GPD: Voting, WaveGuard and Temporal Dependency."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import librosa
import numpy as np
from numpy.typing import NDArray

from dejavox.audio import RATE, Samples
from dejavox.audio.effects import as_samples
from dejavox.lab import stats
from dejavox.lab.oneshot.accuracy import Defence
from dejavox.lab.oneshot.study import Plan, Study
from dejavox.lab.oneshot.tasks import Recogniser
from dejavox.oneshot.distortions import distort
from dejavox.oneshot.fitting import lowest
from dejavox.oneshot.models import Embeddings, SpeakerModel
from dejavox.oneshot.rules import Scores, Task, ds

_NEIGHBOURS = ("dither",) * 20
_WAVEGUARD = ("Griffin-Lim 40 bands", "LPC order 20")
_TEMPORAL = ("first 50%", "first 80%")


def baselines(study: Study, task: Task) -> dict[str, Defence]:
    """Build the baseline detectors for a task.

    Those with a threshold are tuned on the same speakers and false-flag rate as the fitted rule.
    """
    false_flags = study.plan.false_flags

    def moves_too_far(variants: Sequence[str]) -> Defence:
        most = lowest(ds(study.genuine_scores(task, variants)).mean(axis=1), 1 - false_flags)
        return Defence(variants, lambda scores: ds(scores[..., 0]).mean(axis=1) > most)

    higher = lowest(study.genuine_scores(task, ())[:, 0], false_flags)
    return {
        "Voting": Defence(_NEIGHBOURS, lambda scores: _outvoted(study.recogniser(task), scores)),
        "WaveGuard": moves_too_far(_WAVEGUARD),
        "Temporal Dependency": moves_too_far(_TEMPORAL),
        "Higher threshold": Defence((), lambda scores: scores[:, 0, 0] < higher),
    }


def probing_rows(
    traces: list[list[Samples]],
    enrolments: list[Embeddings],
    genuine: list[tuple[Samples, Embeddings]],
    model: SpeakerModel,
    threshold: float,
    seed: int,
) -> list[dict[str, Any]]:
    """Compute LSH-GPD's table rows for Voting and WaveGuard, on traces aimed at `enrolments`.

    WaveGuard's limit is set on every other genuine query, and both are measured on the rest.
    """
    rng, verifier = np.random.default_rng(seed), Recogniser("verification", threshold)

    def scores(clips: list[Samples], enrolment: Embeddings) -> Scores:
        return np.asarray(model.embed(clips) @ enrolment, float)[None]

    def voting(x: Samples, enrolment: Embeddings) -> bool:
        clips = [x, *(distort(x, variant, rng) for variant in _NEIGHBOURS)]
        return bool(_outvoted(verifier, scores(clips, enrolment)[..., None])[0])

    def moved(x: Samples, enrolment: Embeddings) -> float:
        return float(ds(scores([x, _shelves(x)], enrolment))[0, 0])

    tuning, held_out = genuine[1::2] or genuine, genuine[::2]
    most = lowest(np.array([moved(*query) for query in tuning]), 1 - Plan.false_flags)
    detectors: dict[str, Callable[[Samples, Embeddings], bool]] = {
        "Voting": voting,
        "WaveGuard": lambda x, enrolment: moved(x, enrolment) > most,
    }
    rows = []
    for name, flags in detectors.items():
        started = time.process_time()
        runs = [[flags(x, e) for x in trace] for trace, e in zip(traces, enrolments, strict=True)]
        false = sum(flags(*query) for query in held_out)
        attacking, missed = sum(map(len, runs)), sum(run.count(False) for run in runs)
        queries = attacking + len(held_out)
        rows.append(
            stats.strides([run.index(True) + 1 if any(run) else None for run in runs])
            | {
                "detector": name,
                "accuracy": 1 - (missed + false) / queries,
                "fnr": missed / attacking,
                "fpr": false / len(held_out),
                "ms_per_query": 1000 * (time.process_time() - started) / queries,
                "attack_queries": attacking,
                "genuine_queries": len(held_out),
            }
        )
    return rows


def _outvoted(recogniser: Recogniser, scores: Scores) -> NDArray[np.bool_]:
    """Return whether the neighbours' mean score gives a different decision from the query's."""
    return np.asarray(
        recogniser.accepts(scores[:, 0]) != recogniser.accepts(scores[:, 1:].mean(axis=1))
    )


def _shelves(x: Samples) -> Samples:
    """Apply WaveGuard's shelving filter around the clip's median spectral centroid."""
    centroid = np.median(librosa.feature.spectral_centroid(y=x, sr=RATE, n_fft=512))
    hz = np.fft.rfftfreq(len(x), 1 / RATE)
    gains_db = -30 * (hz < 0.1 * centroid) - 12 * (hz > 1.5 * centroid)
    return as_samples(np.fft.irfft(np.fft.rfft(x) * 10 ** (gains_db / 20), len(x)))
