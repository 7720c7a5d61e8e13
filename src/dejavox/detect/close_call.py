"""FastDTW's second opinion. A copy keeps time, and a person who repeats a phrase does not."""

import numpy as np
from fastdtw import fastdtw
from numpy.typing import NDArray

from dejavox.detect import signature
from dejavox.detect.screen import Alignment

_FRAMES = 48
_RADIUS = 2
_STRAIGHT_SHARE = 0.95
_TOLERANCE_FRAMES = 0.7


def keeps_time(new: bytes, old: bytes, alignment: Alignment) -> bool:
    """Whether the FastDTW path, over 1.5 s around the screen's match, is one straight line.

    The line may slope, since an attacker may change the speed. Frames count by their marked bands.
    """
    a, b = signature.unpack(new), signature.unpack(old)
    middle = len(alignment.new) // 2
    i, j = alignment.new[middle], alignment.old[middle]
    back = min(i, j, _FRAMES // 2)
    on = min(len(a) - i, len(b) - j, _FRAMES - back)
    a, b = a[i - back : i + on], b[j - back : j + on]
    _, path = fastdtw(a, b, radius=_RADIUS, dist=_squared_distance)
    rows, columns = np.array(path).T
    weights = np.minimum(np.count_nonzero(a, axis=1)[rows], np.count_nonzero(b, axis=1)[columns])
    if len(set(columns[weights > 0])) < 2:
        return False
    line = np.polyval(np.polyfit(columns, rows, 1, w=np.sqrt(weights)), columns)
    straight = np.abs(rows - line) <= _TOLERANCE_FRAMES
    return bool(weights[straight].sum() >= _STRAIGHT_SHARE * weights.sum())


def _squared_distance(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
    difference = x - y
    return float(difference.dot(difference))
