"""The paper's experiment: undisguised attacks on a real model, from rotating accounts."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dejavox.audio import Samples
from dejavox.lab import probing, stats
from dejavox.lab.bench import Bench, LabFingerprinter
from dejavox.lab.material import Material
from dejavox.lab.probing import Victim
from dejavox.oneshot.models import SpeakerModel


def traces(
    attack: str,
    speech: Material,
    model: SpeakerModel,
    threshold: float,
    *,
    limit: int,
    seed: int,
    cache: Path,
) -> list[tuple[list[Samples], Victim]]:
    """Run the attack from each stolen recording, and return each trace with its victim.

    The victim is a speaker whom the model does not confuse with the recording, except for
    Kenansville, which evades the recording's own speaker.
    """
    enrolments, own = model.embed(speech.others), model.embed(speech.stolen)
    found = []
    for number, x in enumerate(speech.stolen):
        scores = enrolments @ own[number]
        typical = enrolments[scores.argsort()[len(scores) // 2]]
        victim = Victim(model, own[number] if attack == "Kenansville" else typical, threshold)
        found.append((probing.trace(attack, x, [seed, number], victim, limit, cache), victim))
    return found


def measure(runs: Sequence[Sequence[Samples]], fingerprinter: LabFingerprinter) -> dict[str, Any]:
    """Replay attack traces through the detector, and measure how soon each is caught.

    As in the paper, a query counts as missed if it is still not flagged when its attack ends.
    """
    strides: list[int | None] = []
    later = later_flagged = missed = 0
    started = time.process_time()
    for run in runs:
        bench = Bench(fingerprinter.rules)
        fingerprints = [
            fingerprinter(x, n, speaker=f"victim-{n}", source=f"s{n}") for n, x in enumerate(run)
        ]
        flagged = [bool(bench.show(fingerprint).campaign) for fingerprint in fingerprints]
        stride = flagged.index(True) + 1 if any(flagged) else None
        strides.append(stride)
        later += len(flagged[stride:]) if stride else 0
        later_flagged += sum(flagged[stride:]) if stride else 0
        missed += sum(not bench.is_flagged(fingerprint) for fingerprint in fingerprints)
    queries = sum(map(len, runs))
    return stats.strides(strides) | {
        "queries": queries,
        "missed": missed,
        "later_flagged": later_flagged / later if later else None,
        "ms_per_query": 1000 * (time.process_time() - started) / queries,
    }
