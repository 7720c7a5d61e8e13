"""False alerts: genuine traffic, all within one window, as it is and through telephone codecs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from dejavox.audio import Samples, effects
from dejavox.detect import paper
from dejavox.detect.screen import screen
from dejavox.lab import probing
from dejavox.lab.attacks import fakebob
from dejavox.lab.bench import Bench, Press, Variant
from dejavox.lab.corpus import Clip
from dejavox.lab.disguises import DISGUISES
from dejavox.lab.material import QUERY_SAMPLES, Material
from dejavox.whistler.calibration import rate_at_most
from dejavox_schemas.internal import Fingerprint

CHANNELS = ("as recorded", "g711", "opus")

Traffic = Sequence[tuple[Clip, Samples]]


def through(traffic: Traffic, channel: str) -> list[Samples | bytes]:
    codec = effects.CODECS.get(channel)
    return [effects.encode(x, *codec) if codec else x for _, x in traffic]


def fingerprints(
    traffic: Traffic, audio: Sequence[Samples | bytes], press: Press
) -> list[Fingerprint]:
    """A known speaker is one account. Where the corpus names none, each clip has its own."""
    return [
        press(data, n, speaker=f"{clip.set}/{clip.speaker or n}", source="gateway")
        for n, ((clip, _), data) in enumerate(zip(traffic, audio, strict=True))
    ]


def measure(prints: Sequence[Fingerprint], variant: Variant) -> dict[str, Any]:
    bench = Bench(variant.rules, variant.without)
    verdicts = Counter(bench.show(fingerprint).verdict for fingerprint in prints)
    flagged = sum(map(bench.is_flagged, prints))
    return {
        "queries": len(prints),
        "findings": len(bench.findings()),
        "flagged": flagged,
        "fpr": flagged / len(prints),
        "fpr_bound": rate_at_most(flagged, len(prints)),
        "unscorable": verdicts["unscorable"] / len(prints),
    }


def similarities(
    traffic: Traffic, sets: Sequence[Material], press: Press, *, pairs: int, seed: int
) -> dict[str, list[float]]:
    """The profile's own measure, on pairs that are as alike as genuine ones get and on attacks."""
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
        x, y = (press(clip, speaker="one") for clip in (a, b))
        if {x.outcome, y.outcome} != {"scored"}:
            return []
        first, second = x.postings[0].frames, y.postings[0].frames
        if press.rules.profile == "paper":
            return [paper.distance(first, second)]
        return [screen(first, [second])[0][0]]

    return {
        label: [round(value, 2) for pair in group for value in measured(*pair)]
        for label, group in groups.items()
    }
