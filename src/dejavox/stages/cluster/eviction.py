"""Which rows a bucket gives up, so that a query's cost does not grow with the traffic."""

from collections import Counter

from dejavox import thresholds
from dejavox.features.signature import FRAME_BYTES
from dejavox.stages.cluster.bucket import Row
from dejavox.stages.cluster.copies import Candidate, Search
from dejavox_schemas.internal import KeyKind


def redundant_rows(row: Row, search: Search) -> list[Row]:
    """During a flood, the earlier copies of a recording that the new row can stand in for.

    A row stays if a replay finding may yet need it, or if it counts against FastDTW's budget.
    """
    if row.number < thresholds.FLOOD_POSTINGS:
        return []
    kept = next(filter(None, map(_copies_to_keep, search.candidates)), None)
    if kept is None:
        return []
    replaceable = [
        other
        for other in search.near_copies
        if not (other.earlier_uses or other.query.accepted or other.used_fastdtw)
    ]
    return sorted(replaceable, key=lambda other: -other.number)[kept:]


def _copies_to_keep(candidate: Candidate) -> int | None:
    """None if the match spans too little of the earlier row to replace it."""
    if candidate.is_tight:
        return 1 if candidate.alignment.share >= thresholds.FLOOD_TIGHT_SHARE else None
    spans_enough = candidate.alignment.share >= thresholds.FLOOD_LOOSE_SHARE
    return thresholds.FLOOD_LOOSE_COPIES if spans_enough else None


def overflow(kind: KeyKind, rows: list[Row], stale_before_ms: int) -> list[Row]:
    """Which of `rows`, newest first, must go to bring the bucket down to its cap."""
    if len(rows) <= thresholds.FEWEST_ROWS:
        return []
    scored = [row for row in rows if row.features]
    evicted = [row for row in rows if not row.features][thresholds.UNSCORABLE_ROWS :]
    while _is_over_cap(kind, scored):
        evicted.append(_least_useful(scored, stale_before_ms))
        scored = [row for row in scored if row is not evicted[-1]]
    return evicted


def _is_over_cap(kind: KeyKind, rows: list[Row]) -> bool:
    cap = thresholds.SPEAKER_BUCKET_ROWS if kind is KeyKind.SPEAKER else thresholds.HASH_BUCKET_ROWS
    frames = sum(len(row.features) for row in rows) / FRAME_BYTES
    too_long = len(rows) > thresholds.FEWEST_ROWS and frames > cap * thresholds.FRAMES_PER_ROW
    return len(rows) > cap or too_long


def _least_useful(rows: list[Row], stale_before_ms: int) -> Row:
    """The oldest row that is outside the window, or else the oldest of the larger of two groups.

    The groups are the rows that have matched another, and the rows that have not. So unrelated
    queries cannot push a campaign out, and a campaign cannot push out everything else.
    """
    older, sizes = rows[1:], Counter(row.cluster for row in rows)
    stale = [row for row in older if row.query.time_ms < stale_before_ms]
    matched = [row for row in older if sizes[row.cluster] > 1]
    unmatched = [row for row in older if sizes[row.cluster] == 1]
    return (stale or (matched if len(matched) > len(unmatched) else unmatched))[-1]
