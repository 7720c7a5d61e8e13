"""Which rows of a bucket a new row is an altered copy of."""

from collections import Counter
from typing import NamedTuple

from msgspec import Struct, field

from dejavox import thresholds
from dejavox.features.clip import Clip
from dejavox.matching import local_dtw, timing, waveform
from dejavox.matching.local_dtw import Alignment, Peak
from dejavox.rules import Rules
from dejavox.stages.cluster.bucket import Row
from dejavox_schemas.internal import KeyKind, Link, Match, QueryInfo

MATCH_FRAMES = 256
"""A match is aligned, and passed on, as up to 8 s of each clip."""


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
    used_fastdtw: bool = False


def find_copies(row: Row, others: list[Row], kind: KeyKind, rules: Rules) -> Search:
    """A close call matches if its frames agree tightly, or if FastDTW finds that it keeps time."""
    ranked = _near_copies(row, others, kind, rules)
    if not ranked:
        return Search()
    sizes = Counter([other.cluster for other in others])
    search = Search([near.other for near in ranked], clusters={row.cluster} & sizes.keys())
    for other, peak, margin, is_sure in ranked:
        if len(search.candidates) == thresholds.CANDIDATES:
            break
        if other.cluster in search.clusters:
            continue
        candidate = _align(row, other, peak, sizes[other.cluster])
        search.candidates.append(candidate)
        if not (is_sure or candidate.is_tight):
            if margin < rules.close_score:
                continue
            # A cluster that is already a finding takes a close call with no second opinion.
            if candidate.cluster_size < rules.opens_at:
                if search.used_fastdtw or not _can_afford_fastdtw(others):
                    continue
                search.used_fastdtw = True
                new, old = candidate.new.signature, candidate.old.signature
                if not timing.keeps_time(new, old, candidate.alignment):
                    continue
        search.clusters.add(other.cluster)
        search.copies.append(candidate)
    return search


def as_match(link: Link, new: QueryInfo, old: QueryInfo, in_new: Clip, in_old: Clip) -> Match:
    return Match(link, new, old, in_new.signature, in_old.signature, in_new.sketch, in_old.sketch)


def _near_copies(row: Row, others: list[Row], kind: KeyKind, rules: Rules) -> list[_NearCopy]:
    """Sure matches first, and then by score."""
    if not others:
        return []
    peaks = local_dtw.peaks(row.features, [other.features for other in others])
    alike = [
        pair for pair in zip(others, peaks, strict=True) if pair[1].score >= thresholds.ALIKE_SCORE
    ]
    near, unsure = list[_NearCopy](), list[_NearCopy]()
    for other, peak in alike:
        repeats = _repeats(row, other, kind, len(alike) - 1)
        margin = peak.score - thresholds.SCORE_PER_REPEAT * repeats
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


def _repeats(row: Row, other: Row, kind: KeyKind, in_this_bucket: int) -> int:
    """How many other times the same person may have said the same thing.

    A hash bucket holds only the few that are most alike. For one account's queries it assumes the
    worst, and leaves the rest to the account's bucket. Queries with no account have no such bucket,
    and may or may not be one person's.
    """
    if kind is KeyKind.SPEAKER or row.query.speaker != other.query.speaker:
        return in_this_bucket
    return thresholds.SPEAKER_BUCKET_ROWS // (1 if row.query.speaker else 2)


def _align(row: Row, other: Row, peak: Peak, cluster_size: int) -> Candidate:
    """A peak is where a stretch ends, so three quarters of each excerpt lie before it."""
    new = row.clip.cut(peak.new_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    old = other.clip.cut(peak.old_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    return Candidate(other, cluster_size, new, old, local_dtw.align(new.signature, old.signature))


def _can_afford_fastdtw(others: list[Row]) -> bool:
    return sum(other.used_fastdtw for other in others) < thresholds.FASTDTW_CALLS
