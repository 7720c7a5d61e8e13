"""What the detector measures on two clips, and on a repeat, so that an analyst can compare them."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from dejavox.audio import Samples
from dejavox.audio.decode import decode
from dejavox.features.analysis import analyse
from dejavox.matching import local_dtw, waveform


@dataclass(frozen=True)
class Measurements:
    score: float
    z: float
    z_by_lag: NDArray[np.float64]


def between(first: Samples, second: Samples) -> Measurements | None:
    """None if either clip holds no speech."""
    a, b = analyse(first), analyse(second)
    if not (a and b):
        return None
    (peak,) = local_dtw.peaks(a.clip.signature, [b.clip.signature])
    (correlation,) = waveform.correlate(a.clip, [b.clip], [peak])
    by_lag = waveform.z_by_lag(a.clip, b.clip, peak)
    # The detector gives up early on a pair that is plainly no copy, and then has no z of its own.
    return Measurements(peak.score, correlation.z or float(np.abs(by_lag).max()), by_lag)


def of_a_repeat() -> Measurements:
    """Two takes of the demo's passphrase, in one synthetic voice."""
    clips = files("dejavox") / "demo" / "clips"
    found = between(
        *(decode((clips / f"synthetic-passphrase-{n}.opus").read_bytes()) for n in (1, 2))
    )
    assert found
    return found
