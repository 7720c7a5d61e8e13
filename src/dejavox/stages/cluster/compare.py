"""Compares a new query with earlier ones, and says which it belongs with.

`find_repeats` finds the same samples, and `find_copies` finds altered copies. Two more searches run
only in an account's bucket: `find_shifted_copies` and `earlier_pairs`.
"""

from collections import Counter
from typing import NamedTuple

from msgspec import Struct, field

from dejavox import limits
from dejavox.audio import RATE
from dejavox.features.clip import Clip, concatenate
from dejavox.features.fbank import HOP
from dejavox.features.signature import Signature
from dejavox.matching import local_dtw, pitch_shift, timing, waveform
from dejavox.matching.local_dtw import Alignment, Peak
from dejavox.stages.attempts import is_retry
from dejavox.stages.cluster.buckets import HomeEntry
from dejavox.thresholds import Thresholds
from dejavox_schemas.internal import Features, Link, Match, QueryInfo

MATCH_FRAMES = 256
"""A match is aligned, and passed on, as up to 8 s of each clip."""

# Comparing two queries costs the product of their lengths, so many long views share a limit.
_MOST_FRAMES = 2 * (limits.MAX_SECONDS + 1) * RATE // HOP
_BLOCK_HASH_BYTES = 2


class Row(Struct, frozen=True):
    """A query as it is compared: its entry in a bucket, and what is stored for it."""

    entry: HomeEntry
    query: QueryInfo
    clip: Clip


class Linked(Struct, frozen=True):
    """An earlier row that the new one belongs with, and the stretch of each that shows it."""

    link: Link
    other: Row
    new: Clip = Clip(b"")
    old: Clip = Clip(b"")

    def as_match(self, new: QueryInfo, old: QueryInfo) -> Match:
        signatures = self.new.signature, self.old.signature
        return Match(self.link, new, old, *signatures, self.new.sketch, self.old.sketch)


def end_to_end(views: list[Features]) -> Clip:
    if len(views) == 1:
        return Clip(*views[0])
    return concatenate([Clip(*view).part(0, _MOST_FRAMES // len(views)) for view in views])


class Repeats(NamedTuple):
    repeated: list[Row]
    different_audio: list[Row]
    earlier_uses: int
    links: list[Linked]


def find_repeats(
    row: Row, others: list[Row], thresholds: Thresholds, *, is_one_sender: bool
) -> Repeats:
    """Find the rows whose samples a new row repeats, whole or as a buffer that has grown.

    Only one sender's bucket can count retries, so elsewhere the same audio goes as a replay. The
    campaign stage, which sees every use, may find that it was a retry.
    """
    query = row.query
    same_audio, buffers, different_audio = [], [], []
    for other in others:
        if other.query.audio_hash == query.audio_hash:
            same_audio.append(other)
        elif query.call and _is_same_buffer(query, other.query):
            buffers.append(other)
        else:
            different_audio.append(other)
    repeated = same_audio + buffers
    if not repeated:
        return Repeats([], different_audio, 0, [])

    earlier_uses = max(other.entry.earlier_uses for other in repeated) + 1
    may_retry = earlier_uses <= thresholds.max_retries
    links = []
    if buffers:
        shortest = min(buffers, key=lambda other: other.query.frame_count)
        links.append(Linked(Link.RETRY if may_retry else Link.SIMILAR, shortest))
    if same_audio:
        uses = sorted(same_audio, key=lambda other: other.query.order)
        retried = [use for use in uses if is_retry(query, use.query, thresholds.retry_ms)]
        if retried and may_retry and is_one_sender:
            links.append(Linked(Link.RETRY, retried[0]))
        else:
            excerpt = row.clip.cut(query.frame_count // 2, MATCH_FRAMES)
            links.append(Linked(Link.REPLAY, uses[0], excerpt, excerpt))
    return Repeats(repeated, different_audio, earlier_uses, links)


def _is_same_buffer(a: QueryInfo, b: QueryInfo) -> bool:
    """Whether one is the beginning of the other, in the same call.

    The shorter one's last block is not compared, because a resampler or codec ends it differently.
    """
    shorter, longer = sorted((a.block_hashes, b.block_hashes), key=len)
    return (
        a.call == b.call
        and _BLOCK_HASH_BYTES < len(shorter) < len(longer)
        and longer.startswith(shorter[:-_BLOCK_HASH_BYTES])
    )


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

    def is_tight(self, thresholds: Thresholds) -> bool:
        return self.alignment.agreement >= thresholds.tight_agreement

    def keeps_time(self, thresholds: Thresholds) -> bool:
        return timing.keeps_time(self.new.signature, self.old.signature, self.alignment, thresholds)


class CopySearch(Struct):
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


def find_copies(
    row: Row, others: list[Row], thresholds: Thresholds, repeats: int | None = None
) -> CopySearch:
    """Find the earlier rows that a new one is an altered copy of.

    A close call matches if its frames agree tightly, or if it keeps time. `repeats` is how many
    other times the same person may have said the same thing. By default, it is the number of
    `others` that are alike.
    """
    ranked = _near_copies(row, others, thresholds, repeats) if others else []
    if not ranked:
        return CopySearch()
    sizes = Counter([other.entry.cluster for other in others])
    search = CopySearch(
        [near.other for near in ranked], clusters={row.entry.cluster} & sizes.keys()
    )
    for other, peak, margin, is_sure in ranked:
        if len(search.candidates) == thresholds.candidates:
            break
        if other.entry.cluster in search.clusters:
            continue
        found = _align(row, other, peak, sizes[other.entry.cluster])
        search.candidates.append(found)
        if (
            is_sure
            or found.is_tight(thresholds)
            or (margin >= thresholds.close_score and found.keeps_time(thresholds))
        ):
            search.clusters.add(other.entry.cluster)
            search.copies.append(found)
    return search


def _near_copies(
    row: Row, others: list[Row], thresholds: Thresholds, repeats: int | None
) -> list[_NearCopy]:
    """Rank the rows that may be copies: sure matches first, and then by score."""
    peaks = local_dtw.peaks(row.clip.signature, [other.clip.signature for other in others])
    if repeats is None:
        repeats = max(sum(peak.score >= thresholds.alike_score for peak in peaks) - 1, 0)
    by_chance = thresholds.score_per_repeat * repeats
    near, unsure = list[_NearCopy](), list[_NearCopy]()
    # A codec can leave a copy's signature almost no score, so any peak gives a lag to try.
    for other, peak in (pair for pair in zip(others, peaks, strict=True) if pair[1].score):
        margin = peak.score - by_chance
        found = _NearCopy(other, peak, margin, is_sure=margin >= thresholds.match_score)
        (near if found.is_sure else unsure).append(found)
    if unsure:
        clips = [each.other.clip for each in unsure]
        correlations = waveform.correlate(
            row.clip, clips, [each.peak for each in unsure], thresholds
        )
        for each, correlation in zip(unsure, correlations, strict=True):
            if correlation.z >= thresholds.waveform_z:
                near.append(each._replace(is_sure=True))
            elif each.peak.score >= thresholds.close_score:
                near.append(each)
    return sorted(near, key=lambda each: (not each.is_sure, -each.peak.score))


def _align(row: Row, other: Row, peak: Peak, cluster_size: int) -> Candidate:
    """Align two rows around their peak. A peak ends a stretch, so most of it lies before."""
    new = row.clip.cut(peak.new_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    old = other.clip.cut(peak.old_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    return Candidate(other, cluster_size, new, old, local_dtw.align(new.signature, old.signature))


def find_shifted_copies(row: Row, rejected: list[Row], thresholds: Thresholds) -> list[Row]:
    """Find rejected rows that a new one copies at another speed or in pieces, one per cluster.

    This costs more than `find_copies` and is less sure, so it needs several likenesses to rejected
    queries. Every search for an adversarial example begins with rejections.
    """
    if len(rejected) < thresholds.shifted_copies:
        return []
    peaks = local_dtw.peaks(row.clip.signature, [other.clip.signature for other in rejected])
    repeats = max(sum(peak.score >= thresholds.alike_score for peak in peaks) - 1, 0)
    by_chance = thresholds.score_per_repeat * repeats
    ranked = sorted(zip(rejected, peaks, strict=True), key=lambda pair: -pair[1].score)
    found: list[Row] = []
    for tried, (other, peak) in enumerate(ranked):
        if tried - len(found) > thresholds.shifted_copies:
            break
        new = row.clip.cut(peak.new_end, thresholds.shift_frames)
        old = other.clip.cut(peak.old_end, thresholds.shift_frames)
        if _margin(new.signature, old.signature, peak, thresholds) >= by_chance:
            found.append(other)
        if len(found) == thresholds.shifted_copies:
            return list({other.entry.cluster: other for other in found}.values())
    return []


def _margin(new: Signature, old: Signature, peak: Peak, thresholds: Thresholds) -> float:
    """Measure how far the gain from shifting the pitch, or from reordering, exceeds the bar.

    The two are never added, since a caller who reads out digits in a new order has some of each.
    """
    in_order, in_any_order = pitch_shift.scores(new, old, thresholds)
    perfect = min(local_dtw.peaks(clip, [clip])[0].score for clip in (new, old))
    needed = max(thresholds.shift_gain, thresholds.shift_share * perfect)
    return max(in_order - peak.score, in_any_order - in_order) - needed


def makes_a_pair(copies: list[Candidate], thresholds: Thresholds) -> bool:
    """Whether a new row is a tight copy of most of a row that had matched nothing."""
    return any(
        copy.is_tight(thresholds)
        and copy.alignment.share > thresholds.pair_share
        and copy.cluster_size == 1
        for copy in copies
    )


def earlier_pairs(row: Row, others: list[Row], thresholds: Thresholds) -> list[Linked]:
    """Join a new pair to the account's earlier ones, once there are too many to be retries.

    Gradient estimation sends each perturbation twice, added and subtracted. An attacker who draws a
    new disguise for each such pair never makes a cluster of three, but still makes pairs.
    """

    def separate_pairs(rows: list[Row]) -> list[Row]:
        return [r for r in rows if r.entry.paired and r.entry.cluster != row.entry.cluster]

    found = separate_pairs(others[: thresholds.burst_queries - 1])
    if len(found) + 1 < thresholds.pairs_in_a_burst:
        found = separate_pairs(others)
        if len(found) + 1 < thresholds.pairs_in_a_bucket:
            return []
    return [Linked(Link.PAIRED, other) for other in found[: thresholds.pairs_in_a_bucket - 1]]
