"""Measures false alerts on genuine traffic, as recorded and through telephone codecs.

All of the traffic falls within one detection window.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from dejavox.audio import Samples, effects
from dejavox.features.clip import Clip
from dejavox.lab import calls, probing
from dejavox.lab.attacks import fakebob
from dejavox.lab.bench import LabFingerprinter, Variant
from dejavox.lab.corpus import CorpusClip
from dejavox.lab.disguises import DISGUISES
from dejavox.lab.material import QUERY_SAMPLES, Material
from dejavox.matching import evidence, paper
from dejavox.oneshot.calibration import rate_at_most
from dejavox_schemas.finding import Severity
from dejavox_schemas.internal import Fingerprint

CHANNELS = ("as recorded", "g711", "opus")

_REJECTED_SHARE, _FAILURES_WITH_A_COLD = 0.05, 10

Traffic = Sequence[tuple[CorpusClip, Samples]]


def with_line_sounds(traffic: Traffic, prompts: Sequence[Samples], seed: int) -> Traffic:
    """Add to each call one of the same few line sounds, or the echo of the same prompt."""
    rng = np.random.default_rng(seed)
    lines = list(calls.sounds_on_the_line(prompts, [seed]).values())
    return [(clip, lines[rng.integers(len(lines))](x, rng)) for clip, x in traffic]


def through(traffic: Traffic, channel: str) -> list[Samples | bytes]:
    codec = effects.CODECS.get(channel)
    return [effects.encode(x, *codec) if codec else x for _, x in traffic]


def fingerprint_all(
    traffic: Traffic, audio: Sequence[Samples | bytes], fingerprinter: LabFingerprinter
) -> list[Fingerprint]:
    """Fingerprint each clip as a query in a call of its own, so that any match is a finding.

    Each known speaker is one account. A clip whose speaker the corpus does not name gets its own
    account.
    """
    return [
        fingerprinter(
            data, n, speaker=f"{clip.set}/{clip.speaker or n}", source="gateway", call=f"call-{n}"
        )
        for n, ((clip, _), data) in enumerate(zip(traffic, audio, strict=True))
    ]


def with_rejections(
    traffic: Traffic, fingerprinter: LabFingerprinter, seed: int
) -> dict[str, list[Fingerprint]]:
    """Fingerprint the calls with simulated verifier decisions, which enable the rejection rules.

    Returns the fingerprints for each of two patterns of rejection, by name.
    """
    rng, said = np.random.default_rng(seed), Counter[str]()
    unlucky, with_a_cold = [], []
    for n, (clip, x) in enumerate(traffic):
        speaker, call = f"{clip.set}/{clip.speaker or n}", f"call-{n}"
        accepted = bool(rng.random() >= _REJECTED_SHARE)
        unlucky.append(fingerprinter(x, n, speaker=speaker, call=call, accepted=accepted))
        # An account for each phrase, so that its failures are as alike as a passphrase's.
        speaker += f"/{clip.phrase}"
        said[speaker] += 1
        accepted = said[speaker] > _FAILURES_WITH_A_COLD
        with_a_cold.append(fingerprinter(x, n, speaker=speaker, call=call, accepted=accepted))
    return {"5% rejected": unlucky, "each caller rejected ten times first": with_a_cold}


def measure(fingerprints: Sequence[Fingerprint], variant: Variant) -> dict[str, Any]:
    bench = variant.bench()
    verdicts = Counter(bench.show(fingerprint).verdict for fingerprint in fingerprints)
    flagged = sum(map(bench.is_flagged, fingerprints))
    return {
        "queries": len(fingerprints),
        "findings": sum(finding.severity > Severity.LOW for finding in bench.findings()),
        "flagged": flagged,
        "fpr": flagged / len(fingerprints),
        "fpr_bound": rate_at_most(flagged, len(fingerprints)),
        "unscorable": verdicts["unscorable"] / len(fingerprints),
    }


def similarities(
    traffic: Traffic,
    sets: Sequence[Material],
    fingerprinter: LabFingerprinter,
    *,
    pairs: int,
    seed: int,
) -> dict[str, list[float]]:
    """Compute the profile's similarity measure on genuine repeats and on pairs of attack queries.

    A genuine repeat is one speaker saying one phrase twice, which is as alike as genuine pairs get.
    """
    rng = np.random.default_rng(seed)
    alike = defaultdict(list)
    for clip, x in traffic:
        alike[clip.set, clip.speaker, clip.phrase].append(x[:QUERY_SAMPLES])
    repeats = [pair for clips in alike.values() for pair in itertools.pairwise(clips)]
    groups = {"genuine repeats": [repeats[i] for i in rng.permutation(len(repeats))[:pairs]]}
    stolen = [x for speech in sets for x in speech.stolen]
    for label, name in (
        ("plain", "nothing"),
        ("noise", "noise"),
        ("reverberation", "reverberation"),
    ):
        runs = (
            probing.queries(fakebob, x, [seed, n], disguise=DISGUISES[name])
            for n, x in enumerate(stolen[:pairs])
        )
        groups[f"attack, {label}"] = [(next(run), next(run)) for run in runs]

    def measured(a: Samples, b: Samples) -> list[float]:
        x, y = (fingerprinter(clip, speaker="one") for clip in (a, b))
        if not (x.posting and x.posting.views and y.posting and y.posting.views):
            return []
        first, second = Clip(*x.posting.views[0]), Clip(*y.posting.views[0])
        if fingerprinter.rules.profile == "paper":
            return [paper.distance(first.signature, second.signature)]
        return [evidence.between(first, second, fingerprinter.rules.thresholds).evidence.strength]

    return {
        label: [round(value, 2) for pair in group for value in measured(*pair)]
        for label, group in groups.items()
    }
