"""Counts distinct 64-bit hashes by keeping only the smallest (a k-minimum-values sample).

Adding a hash twice changes nothing, so a redelivery cannot count twice. The count is exact up to
256, and within about 6% after that.
"""

from collections.abc import Collection, Iterable

_KEPT = 257

Distinct = list[int]
"""The smallest hashes, in order."""


def union(sample: Distinct, hashes: Iterable[int]) -> Distinct:
    if len(sample) == _KEPT:
        hashes = [value for value in hashes if value < sample[-1]]
        if not hashes:
            return sample
    return sorted({*sample, *hashes})[:_KEPT]


def difference(sample: Distinct, hashes: Collection[int]) -> Distinct:
    """A full sample stays as it is, because the hashes that would fill the gap are not known."""
    return sample if len(sample) == _KEPT else [value for value in sample if value not in hashes]


def count(sample: Distinct) -> int:
    if len(sample) < _KEPT:
        return len(sample)
    return max(_KEPT, round((_KEPT - 1) * 2**64 / sample[-1]))
