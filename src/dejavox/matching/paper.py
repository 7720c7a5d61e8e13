"""The `paper` profile's comparison of two clips: FastDTW on log FBANK."""

import numpy as np
from fastdtw import fastdtw

from dejavox.features.compiled import compiled
from dejavox.features.fbank import PAPER_BANDS, Frames


def distance(a: bytes, b: bytes) -> float:
    """Compute the FastDTW distance with L2 frame costs, divided by both clips' total frames."""
    x, y = _frames(a), _frames(b)
    return float(fastdtw(x, y, dist=2)[0]) / (len(x) + len(y))


def is_similar(a: bytes, b: bytes, threshold: float) -> bool:
    """Return whether the FastDTW distance between two clips is at most `threshold`.

    Exact DTW is a lower bound on FastDTW's cost. So a compiled exact pass rules most pairs out
    first, and never changes an answer.
    """
    x, y = _frames(a), _frames(b)
    # The margin covers rounding: the bound is summed in single precision.
    limit = threshold * (len(x) + len(y)) * 1.001
    return _exact_within(x, y, limit) and distance(a, b) <= threshold


def _frames(data: bytes) -> Frames:
    return np.frombuffer(data, "<f4").reshape(-1, PAPER_BANDS)


@compiled
def _exact_within(x: Frames, y: Frames, limit: float) -> bool:
    beyond = 2 * limit + 1
    before, after = np.full(len(y) + 1, beyond), np.full(len(y) + 1, beyond)
    before[0] = 0
    for frame in x:
        after[0] = beyond
        for j in range(len(y)):
            cheapest = min(before[j], before[j + 1], after[j])
            if cheapest <= limit:
                square = np.float32(0)
                for band in range(PAPER_BANDS):
                    square += (frame[band] - y[j, band]) ** 2
                cheapest += np.sqrt(square)
            after[j + 1] = cheapest
        if after.min() > limit:
            return False
        before, after = after, before
    return bool(before[-1] <= limit)
