"""FastDTW's second opinion on a match that rests on the harmonics alone.

A copy keeps the original's timing, and a person who repeats a phrase does not. The local DTW
penalises every step off the diagonal, so its path is straight whatever it is given. FastDTW's path
bends wherever that makes the frames agree better.
"""

import numpy as np
from fastdtw import fastdtw
from numpy.typing import NDArray

from dejavox.features import signature
from dejavox.features.signature import Signature
from dejavox.matching.local_dtw import Alignment
from dejavox.thresholds import Thresholds


def keeps_time(
    new: Signature, old: Signature, alignment: Alignment, thresholds: Thresholds
) -> bool:
    """Return whether FastDTW's path is straight, around the middle of `alignment`.

    The line may have any slope, since an attacker may change the speed. Each step is weighted by
    its frames' marked bands, so that silence does not count.
    """
    first = max((len(alignment.new) - thresholds.timing_frames) // 2, 0)
    last = min(first + thresholds.timing_frames, len(alignment.new)) - 1
    a, b = (
        signature.unpack(packed)[path[first] : path[last] + 1].astype(np.float32)
        for packed, path in ((new, alignment.new), (old, alignment.old))
    )
    # A frame is a vector of 1, -1 and 0, and a step costs the squared distance between two.
    rows, columns = np.array(fastdtw(a, b, dist=lambda x, y: (d := x - y) @ d)[1]).T
    weights = np.minimum(np.count_nonzero(a, axis=1)[rows], np.count_nonzero(b, axis=1)[columns])
    return _share_on_a_line(rows, columns, weights, thresholds) >= thresholds.straight_share


def _share_on_a_line(
    rows: NDArray[np.intp], columns: NDArray[np.intp], weights: NDArray[np.intp], limits: Thresholds
) -> float:
    """Return the fraction of a path's weight that lies near its least-squares line."""
    if len(np.unique(columns[weights > 0])) < 2:
        return 0.0
    line = np.polyval(np.polyfit(columns, rows, 1, w=np.sqrt(weights)), columns)
    is_near = np.abs(rows - line) <= limits.straight_tolerance_frames
    return float(weights[is_near].sum() / weights.sum())
