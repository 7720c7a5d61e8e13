"""A recording that comes back: changed, through a channel, in part, or as a loud example."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from dejavox.audio import RATE, Samples, effects
from dejavox.lab import channels, native
from dejavox.lab.bench import Bench, LabFingerprinter
from dejavox.lab.changes import CHANGES
from dejavox.lab.channels import Channel
from dejavox.lab.material import Material
from dejavox_schemas.finding import Kind, Severity

_LATER_S = 3 * 3600
# The victim's other calls, which are in the account's bucket too.
_HISTORY = 5


class Calls(NamedTuple):
    original: Samples
    replay: Samples


Replayer = Callable[[Samples, Generator], Calls]


def replayers() -> dict[str, Replayer]:
    """Return the ways to replay a recording, by name. Some need a library that may be absent."""
    found: dict[str, Replayer] = {
        name: partial(_through, channel) for name, channel in channels.available().items()
    }
    found |= {name: partial(_changed, change) for name, change in CHANGES.items()}
    if native.rnnoise():
        found["a noise suppressor"] = partial(_changed, lambda x, _: native.suppress_noise(x))
    if native.bcg729():
        found["G.729 on both calls"] = _both_through_g729
    return found


def among_other_speech(speech: Sequence[Samples], own: Sequence[Samples]) -> Replayer:
    """Replay 10 to 15 s from a call of 20 s, after 10 s of the fraudster's `own` speech."""

    def replay(x: Samples, rng: Generator) -> Calls:
        call, seconds = _talk([x], speech, 20, rng), rng.uniform(10, 15)
        start = int(rng.uniform(0, 20 - seconds) * RATE)
        stolen = call[start : start + int(seconds * RATE)]
        before, after = (_talk([], own, length, rng) for length in (10, rng.uniform(0.1, 4)))
        return Calls(_g711(call), _g711(np.concatenate([before, stolen, after])))

    return replay


def measure(
    replayer: Replayer, speech: Material, fingerprinter: LabFingerprinter, seed: int
) -> dict[str, Any]:
    """Measure how many accepted replays are flagged, and how many page, at their second use."""
    rng, flagged, paged = np.random.default_rng(seed), Counter[str](), Counter[str]()
    for x in speech.stolen:
        history = (speech.others[n] for n in rng.permutation(len(speech.others))[:_HISTORY])
        original, again = replayer(x, rng)
        first_uses = [
            fingerprinter(clip, n, speaker="same_account", call=f"call-{n}", accepted=True)
            for n, clip in enumerate([*history, original])
        ]
        for account in ("same_account", "another_account"):
            bench = Bench(fingerprinter.rules)
            for fingerprint in first_uses:
                bench.show(fingerprint)
            replay = fingerprinter(again, _LATER_S, speaker=account, call="b", accepted=True)
            flagged[account] += bench.show(replay).kind == Kind.REPLAY
            found = [(finding.kind, finding.severity) for finding in bench.findings()]
            paged[account] += (Kind.REPLAY, Severity.CRITICAL) in found
    count = len(speech.stolen)
    return {"replays": count} | {
        account: {"flagged": flagged[account] / count, "paged": paged[account] / count}
        for account in flagged
    }


def _through(channel: Channel, x: Samples, rng: Generator) -> Calls:
    return Calls(x, channel(_padded(x, rng), rng))


def _changed(change: Channel, x: Samples, rng: Generator) -> Calls:
    return Calls(_g711(x), _g711(change(_padded(x, rng), rng)))


def _both_through_g729(x: Samples, rng: Generator) -> Calls:
    return Calls(native.through_g729(x), native.through_g729(_padded(x, rng)))


def _padded(x: Samples, rng: Generator) -> Samples:
    return np.pad(x, rng.integers(RATE // 2, size=2))


def _g711(x: Samples) -> Samples:
    return effects.through(effects.as_samples(x), "g711")


def _talk(
    first: list[Samples], speech: Sequence[Samples], seconds: float, rng: Generator
) -> Samples:
    """Join clips, each scaled to the same peak, into that many seconds of speech."""
    clips = [*first, *(speech[n] for n in rng.permutation(len(speech))[:40])]
    joined = np.concatenate([x * np.float32(0.5 / np.abs(x).max()) for x in clips])
    return joined[: int(seconds * RATE)]


def share_linked(groups: Sequence[Sequence[Samples]], fingerprinter: LabFingerprinter) -> float:
    """Measure the share of groups that get a finding, with each clip at an account of its own."""
    linked = 0
    for clips in groups:
        bench = Bench(fingerprinter.rules)
        for n, x in enumerate(clips):
            bench.show(fingerprinter(x, n, speaker=f"account-{n}"))
        linked += any(finding.kind is Kind.PROBING for finding in bench.findings())
    return linked / len(groups)
