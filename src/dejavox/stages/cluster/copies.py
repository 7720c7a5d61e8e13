"""Which earlier queries a new one is an altered copy of."""

from collections import Counter
from typing import NamedTuple

from msgspec import Struct, field

from dejavox import thresholds
from dejavox.features.clip import Clip
from dejavox.matching import local_dtw, timing, waveform
from dejavox.matching.local_dtw import Alignment, Peak
from dejavox.rules import Rules
from dejavox.stages.cluster.rows import MATCH_FRAMES, Linked, Row
from dejavox_schemas.internal import Link


class _NearCopy(NamedTuple):
    other: Row
    peak: Peak
    margin: float
    """The score, less what the best of so many genuine repeats would gain by chance."""
    is_sure: bool
    """The waveforms are the same, or the margin is beyond any genuine repeat's."""


class Candidate(Struct, frozen=True):
    """An earlier row, aligned with the new one around the place where they agree best."""

    other: Row
    cluster_size: int
    new: Clip
    old: Clip
    alignment: Alignment

    @property
    def is_tight(self) -> bool:
        return self.alignment.agreement >= thresholds.TIGHT_AGREEMENT


class Search(Struct):
    near_copies: list[Row] = field(default_factory=list)
    """Every row that is a sure match or a close call, best first."""
    candidates: list[Candidate] = field(default_factory=list)
    """The near copies that were aligned."""
    copies: list[Candidate] = field(default_factory=list)
    """The candidates that match: the best of each cluster."""
    clusters: set[int] = field(default_factory=set)
    """The clusters that the new row belongs to."""

    @property
    def links(self) -> list[Linked]:
        return [Linked(Link.SIMILAR, copy.other, copy.new, copy.old) for copy in self.copies]


def find_copies(row: Row, others: list[Row], rules: Rules, repeats: int | None = None) -> Search:
    """A close call matches if its frames agree tightly, or if it keeps time.

    `repeats` is how many other times the same person may have said the same thing. By default, it
    is the number of `others` that are alike.
    """
    ranked = _near_copies(row, others, rules, repeats) if others else []
    if not ranked:
        return Search()
    sizes = Counter([other.entry.cluster for other in others])
    search = Search([near.other for near in ranked], clusters={row.entry.cluster} & sizes.keys())
    for other, peak, margin, is_sure in ranked:
        if len(search.candidates) == thresholds.CANDIDATES:
            break
        if other.entry.cluster in search.clusters:
            continue
        found = _align(row, other, peak, sizes[other.entry.cluster])
        search.candidates.append(found)
        if is_sure or found.is_tight or (margin >= rules.close_score and _keeps_time(found)):
            search.clusters.add(other.entry.cluster)
            search.copies.append(found)
    return search


def _near_copies(row: Row, others: list[Row], rules: Rules, repeats: int | None) -> list[_NearCopy]:
    """Sure matches first, and then by score."""
    peaks = local_dtw.peaks(row.clip.signature, [other.clip.signature for other in others])
    if repeats is None:
        repeats = max(sum(peak.score >= thresholds.ALIKE_SCORE for peak in peaks) - 1, 0)
    by_chance = thresholds.SCORE_PER_REPEAT * repeats
    near, unsure = list[_NearCopy](), list[_NearCopy]()
    # A codec can leave a copy's signature almost no score, so any peak gives a lag to try.
    for other, peak in (pair for pair in zip(others, peaks, strict=True) if pair[1].score):
        margin = peak.score - by_chance
        found = _NearCopy(other, peak, margin, is_sure=margin >= rules.match_score)
        (near if found.is_sure else unsure).append(found)
    if unsure:
        clips = [each.other.clip for each in unsure]
        correlations = waveform.correlate(row.clip, clips, [each.peak for each in unsure])
        for each, correlation in zip(unsure, correlations, strict=True):
            if correlation.z >= thresholds.WAVEFORM_Z:
                near.append(each._replace(is_sure=True))
            elif each.peak.score >= rules.close_score:
                near.append(each)
    return sorted(near, key=lambda each: (not each.is_sure, -each.peak.score))


def _align(row: Row, other: Row, peak: Peak, cluster_size: int) -> Candidate:
    """A peak is where a stretch ends, so three quarters of each excerpt lie before it."""
    new = row.clip.cut(peak.new_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    old = other.clip.cut(peak.old_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    return Candidate(other, cluster_size, new, old, local_dtw.align(new.signature, old.signature))


def _keeps_time(found: Candidate) -> bool:
    return timing.keeps_time(found.new.signature, found.old.signature, found.alignment)
