"""Which entries a bucket gives up, so that a query's cost does not grow with the traffic.

The queries themselves stay at their homes, where another key can still find them.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from dejavox import thresholds
from dejavox.stages.cluster.bucket import Entry, HomeEntry, KeyEntry

_E = TypeVar("_E", bound=Entry)


def redundant(copies: Iterable[_E]) -> list[_E]:
    """Of the earlier copies of a new query, those that newer ones can stand in for."""
    return sorted(copies, key=lambda entry: -entry.number)[thresholds.FLOOD_COPIES :]


def overflow_of_home(entries: list[HomeEntry], stale_before_ms: int) -> list[HomeEntry]:
    """Which of `entries`, newest first, must go to bring the bucket down to its caps."""
    cap, entries, evicted = thresholds.SPEAKER_BUCKET_ROWS, list(entries), []
    while len(entries) > cap or (
        len(entries) > thresholds.FEWEST_ROWS
        and sum(entry.frames for entry in entries) > cap * thresholds.FRAMES_PER_ROW
    ):
        evicted.append(_least_useful(entries, stale_before_ms))
        entries.remove(evicted[-1])
    return evicted


def overflow_of_key(entries: list[KeyEntry], stale_before_ms: int) -> list[KeyEntry]:
    is_over = len(entries) > thresholds.KEY_BUCKET_ROWS
    return [_least_useful(entries, stale_before_ms)] if is_over else []


def _least_useful(entries: list[_E], stale_before_ms: int) -> _E:
    """The oldest entry that is outside the window, or else the oldest of the larger of two groups.

    The groups are the entries that have matched another, and those that have not. So unrelated
    queries cannot push a campaign out, and a campaign cannot push out everything else.
    """
    older, sizes = entries[1:], Counter([entry.cluster for entry in entries])
    stale = [entry for entry in older if entry.time_ms < stale_before_ms]
    matched = [entry for entry in older if sizes[entry.cluster] > 1]
    unmatched = [entry for entry in older if sizes[entry.cluster] == 1]
    return (stale or (matched if len(matched) > len(unmatched) else unmatched))[-1]
