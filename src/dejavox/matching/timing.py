"""A timing check for borderline matches.

A copy keeps the original's timing, and a person who repeats a phrase does not. The local DTW
penalises every step off the diagonal, so its path is straight whatever it is given. This check uses
plain DTW, whose path bends wherever that makes the frames agree better.
"""

import numpy as np
from numpy.typing import NDArray

from dejavox.features import signature
from dejavox.features.compiled import compiled, popcount
from dejavox.features.signature import Signature, SignatureWords
from dejavox.matching.local_dtw import Alignment, expand
from dejavox.thresholds import Thresholds


def keeps_time(
    new: Signature, old: Signature, alignment: Alignment, thresholds: Thresholds
) -> bool:
    """Return whether the DTW path is straight over 1.5 s around the middle of `alignment`.

    The line may have any slope, since an attacker may change the speed. Each step is weighted by
    its frames' marked bands, so that silence does not count.
    """
    a, b = signature.words(new), signature.words(old)
    middle = len(alignment.new) // 2
    i, j = alignment.new[middle], alignment.old[middle]
    before = min(i, j, thresholds.timing_frames // 2)
    after = min(len(a) - i, len(b) - j, thresholds.timing_frames - before)
    path = _path(a[i - before : i + after], b[j - before : j + after])
    share = _share_on_a_line(path, float(thresholds.straight_tolerance_frames))
    return share >= thresholds.straight_share


@compiled
def _path(new_frames: SignatureWords, old_frames: SignatureWords) -> NDArray[np.float64]:
    """Compute the plain DTW path between two signatures.

    The result has shape (steps, 3): each step's new frame, old frame and weight. A frame is a
    vector of 1, -1 and 0, and a step costs the squared distance between two of them.
    """
    new, old = expand(new_frames), expand(old_frames)
    i, j = len(new_frames), len(old_frames)
    costs = np.full((i + 1, j + 1), 2**30)
    costs[0, 0] = 0
    for a in range(i):
        for b in range(j):
            opposite = popcount((new[0, a] ^ old[0, b]) & new[1, a] & old[1, b])
            cost = 4 * opposite + popcount(new[1, a] ^ old[1, b])
            costs[a + 1, b + 1] = cost + min(costs[a, b], costs[a, b + 1], costs[a + 1, b])
    path, steps = np.empty((i + j, 3)), 0
    while i and j:
        path[steps, 0], path[steps, 1] = i, j
        path[steps, 2] = min(popcount(new[1, i - 1]), popcount(old[1, j - 1]))
        steps += 1
        diagonal, up, left = costs[i - 1, j - 1], costs[i - 1, j], costs[i, j - 1]
        i, j = i - (min(diagonal, up) <= left), j - (min(diagonal, left) < up or diagonal == up)
    return path[:steps]


@compiled
def _share_on_a_line(path: NDArray[np.float64], tolerance: float) -> float:
    """Return the fraction of the path's weight within `tolerance` of its least-squares line."""
    rows, columns, weights = path[:, 0], path[:, 1], path[:, 2]
    total = max(weights.sum(), 1.0)
    rows = rows - (weights * rows).sum() / total
    columns = columns - (weights * columns).sum() / total
    spread = (weights * columns * columns).sum()
    if spread < 1e-6:
        return 0.0
    slope = (weights * columns * rows).sum() / spread
    return float(weights[np.abs(rows - slope * columns) <= tolerance].sum() / total)
