"""Which rows of a bucket a new row is an altered copy of."""

import math
from collections import Counter

from msgspec import Struct, field

from dejavox import thresholds
from dejavox.features import signature
from dejavox.features.signature import Signature
from dejavox.matching import local_dtw, timing
from dejavox.matching.local_dtw import Alignment, Peak
from dejavox.rules import Rules
from dejavox.stages.cluster.bucket import Row
from dejavox_schemas.internal import KeyKind

MATCH_FRAMES = 256
"""A match is aligned, and passed on, as up to 8 s of each signature."""


class Candidate(Struct, frozen=True):
    """An earlier row, aligned with the new one around the place where they agree best."""

    other: Row
    cluster_size: int
    new: Signature
    old: Signature
    alignment: Alignment

    @property
    def is_tight(self) -> bool:
        return self.alignment.agreement >= thresholds.TIGHT_AGREEMENT


class Search(Struct):
    near_copies: list[Row] = field(default_factory=list)
    """Every row that scored at least `close_score`, best first."""
    candidates: list[Candidate] = field(default_factory=list)
    """The near copies that were aligned."""
    copies: list[Candidate] = field(default_factory=list)
    """The candidates that match: the best of each cluster."""
    clusters: set[int] = field(default_factory=set)
    """The clusters that the new row belongs to."""
    used_fastdtw: bool = False


def find_copies(row: Row, others: list[Row], kind: KeyKind, rules: Rules) -> Search:
    """A high score or a tight agreement is a match. Anything less is a close call."""
    ranked = _near_copies(row, others, rules)
    if not ranked:
        return Search()
    sizes = Counter([other.cluster for other in others])
    search = Search([other for _, other in ranked], clusters={row.cluster} & sizes.keys())
    misses = 0
    for peak, other in ranked:
        if len(search.copies) == thresholds.CLUSTERS_JOINED or misses == thresholds.MISSES:
            break
        if other.cluster in search.clusters:
            continue
        candidate = _align(row, other, peak, sizes[other.cluster])
        search.candidates.append(candidate)
        if peak.score < rules.match_score and not candidate.is_tight:
            if peak.score < _close_call_bar(others, rules) or not _weighs_close_call(
                row, other, kind
            ):
                misses += 1
                continue
            # A cluster that is already a finding takes a close call with no second opinion.
            if candidate.cluster_size < rules.opens_at:
                if search.used_fastdtw or not _can_afford_fastdtw(others):
                    continue
                search.used_fastdtw = True
                if not timing.keeps_time(candidate.new, candidate.old, candidate.alignment):
                    continue
        search.clusters.add(other.cluster)
        search.copies.append(candidate)
    return search


def _near_copies(row: Row, others: list[Row], rules: Rules) -> list[tuple[Peak, Row]]:
    if not others:
        return []
    peaks = local_dtw.peaks(row.features, [other.features for other in others])
    near = [pair for pair in zip(peaks, others, strict=True) if pair[0].score >= rules.close_score]
    return sorted(near, key=lambda pair: -pair[0].score)


def _align(row: Row, other: Row, peak: Peak, cluster_size: int) -> Candidate:
    """A peak is where a stretch ends, so three quarters of each excerpt lie before it."""
    new = signature.cut(row.features, peak.new_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    old = signature.cut(other.features, peak.old_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    return Candidate(other, cluster_size, new, old, local_dtw.align(new, old))


def _close_call_bar(others: list[Row], rules: Rules) -> float:
    return rules.close_score + thresholds.CLOSE_SCORE_PER_LOG_ROW * math.log(len(others))


def _weighs_close_call(row: Row, other: Row, kind: KeyKind) -> bool:
    """A close call between one account's queries is weighed only in that account's bucket.

    A hash bucket holds few of the account's repeats, so its bar would be too low for them.
    """
    return kind is KeyKind.SPEAKER or row.query.speaker != other.query.speaker


def _can_afford_fastdtw(others: list[Row]) -> bool:
    return sum(other.used_fastdtw for other in others) < thresholds.FASTDTW_CALLS
