"""Counts distinct 64-bit hashes by keeping the smallest, so a redelivery cannot count twice.

The count is exact up to 256, and within about 6% after that.
"""

from collections.abc import Iterable

_KEPT = 257


def union(sketch: list[int], hashes: Iterable[int]) -> list[int]:
    if len(sketch) == _KEPT:
        hashes = [value for value in hashes if value < sketch[-1]]
        if not hashes:
            return sketch
    return sorted({*sketch, *hashes})[:_KEPT]


def count(sketch: list[int]) -> int:
    if len(sketch) < _KEPT:
        return len(sketch)
    return max(_KEPT, round((_KEPT - 1) * 2**64 / sketch[-1]))
