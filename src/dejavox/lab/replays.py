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
    """Measure the share of accepted replays that are critical findings at their second use."""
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
                fingerprinter(again, _LATER_S, speaker=account, call="b", accepted=True),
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
    """Measure the share of groups that get a finding, with each clip at an account of its own."""
    linked = 0
    for clips in groups:
        bench = Bench(fingerprinter.rules)
        for n, x in enumerate(clips):
            bench.show(fingerprinter(x, n, speaker=f"account-{n}"))
        linked += any(finding.kind is Kind.PROBING for finding in bench.findings())
    return linked / len(groups)
