"""A recording that comes back: through a codec or a room, or as a loud adversarial example."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dejavox.audio import RATE, Samples
from dejavox.lab.bench import Bench, LabFingerprinter
from dejavox.lab.channels import Channel
from dejavox.lab.material import Material
from dejavox_schemas.finding import Kind, Severity

_LATER_S = 3 * 3600
# The victim's other calls, which are in the account's bucket too.
_HISTORY = 5


def measure(
    channel: Channel, speech: Material, fingerprinter: LabFingerprinter, seed: int
) -> dict[str, Any]:
    """The share that are a critical replay at their second use, which begins at another moment."""
    rng, caught = np.random.default_rng(seed), {"victim": 0, "another": 0}
    for x in speech.stolen:
        history = (speech.others[n] for n in rng.permutation(len(speech.others))[:_HISTORY])
        first_uses = [
            fingerprinter(clip, n, speaker="victim", call=f"call-{n}", accepted=True)
            for n, clip in enumerate([*history, x])
        ]
        again = channel(np.pad(x, rng.integers(RATE // 2, size=2)), rng)
        for account in caught:
            bench = Bench(fingerprinter.rules)
            for fingerprint in (
                *first_uses,
                fingerprinter(again, _LATER_S, speaker=account, call="b"),
            ):
                bench.show(fingerprint)
            found = [(finding.kind, finding.severity) for finding in bench.findings()]
            caught[account] += found == [(Kind.REPLAY, Severity.CRITICAL)]
    count = len(speech.stolen)
    return {
        "replays": count,
        "same_account": caught["victim"] / count,
        "another_account": caught["another"] / count,
    }


def share_linked(groups: Sequence[Sequence[Samples]], fingerprinter: LabFingerprinter) -> float:
    """Each clip of a group goes to an account of its own. A group is linked if it has a finding."""
    linked = 0
    for clips in groups:
        bench = Bench(fingerprinter.rules)
        for n, x in enumerate(clips):
            bench.show(fingerprinter(x, n, speaker=f"account-{n}"))
        linked += any(finding.kind is Kind.PROBING for finding in bench.findings())
    return linked / len(groups)
