"""FastDTW's second opinion. A copy keeps time, and a person who repeats a phrase does not."""

import numpy as np
from fastdtw import fastdtw
from numpy.typing import NDArray

from dejavox import thresholds
from dejavox.features import signature
from dejavox.features.signature import Signature
from dejavox.matching.local_dtw import Alignment

# FastDTW is slow, so it sees only 1.5 s.
_FRAMES = 48
_RADIUS = 2


def keeps_time(new: Signature, old: Signature, alignment: Alignment) -> bool:
    """Whether the FastDTW path, over 1.5 s around the middle of `alignment`, is one straight line.

    The line may slope, since an attacker may change the speed. Each step weighs as much as its
    frames have marked bands, so that silence says nothing.
    """
    a, b = signature.unpack(new), signature.unpack(old)
    middle = len(alignment.new) // 2
    i, j = alignment.new[middle], alignment.old[middle]
    before = min(i, j, _FRAMES // 2)
    after = min(len(a) - i, len(b) - j, _FRAMES - before)
    a, b = a[i - before : i + after], b[j - before : j + after]
    _, path = fastdtw(a, b, radius=_RADIUS, dist=_squared_distance)
    rows, columns = np.array(path).T
    weights = np.minimum(np.count_nonzero(a, axis=1)[rows], np.count_nonzero(b, axis=1)[columns])
    if len(set(columns[weights > 0])) < 2:
        return False
    line = np.polyval(np.polyfit(columns, rows, 1, w=np.sqrt(weights)), columns)
    straight = np.abs(rows - line) <= thresholds.STRAIGHT_TOLERANCE_FRAMES
    return bool(weights[straight].sum() >= thresholds.STRAIGHT_SHARE * weights.sum())


def _squared_distance(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
    difference = x - y
    return float(difference.dot(difference))
