"""Compares a new query with earlier ones, and says which it belongs with.

`find_repeats` finds the same samples, and `find_copies` finds altered copies. Two more searches run
only in an account's bucket, for probes that are too well disguised to match one by one:
`find_disguised_copies` and `earlier_pairs`.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from dejavox import limits
from dejavox.audio import RATE
from dejavox.features.clip import Clip, concatenate
from dejavox.features.fbank import HOP
from dejavox.matching import evidence, local_dtw
from dejavox.matching.evidence import Measurement
from dejavox.stages.attempts import is_retry
from dejavox.stages.cluster.buckets import HomeEntry
from dejavox.thresholds import Thresholds
from dejavox_schemas.internal import Features, Link, Match, MatchEvidence, MatchRule, QueryInfo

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
    evidence: MatchEvidence | None = None

    def as_match(self, new: QueryInfo, old: QueryInfo) -> Match:
        signatures = self.new.signature, self.old.signature
        sketches = self.new.sketch, self.old.sketch
        return Match(self.link, new, old, *signatures, *sketches, self.evidence)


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


class Copy(NamedTuple):
    """A match with an earlier row."""

    link: Linked
    share: float
    """The share of the earlier row that a sure match spans. It is 0 for a likely one."""
    cluster_size: int


class CopySearch(Struct):
    matching: list[Row] = field(default_factory=list)
    """Every row that is known to match, best first."""
    copies: list[Copy] = field(default_factory=list)
    """The best match in each cluster."""
    clusters: set[int] = field(default_factory=set)
    """The clusters that the new row belongs to."""
    is_sure: bool = False

    @property
    def links(self) -> list[Linked]:
        return [copy.link for copy in self.copies]


def find_copies(
    row: Row, others: list[Row], thresholds: Thresholds, repeats: int | None = None
) -> CopySearch:
    """Find the earlier rows that a new one copies. `repeats` is as for `evidence.matches`."""
    clips = [other.clip for other in others]
    found = evidence.matches(row.clip, clips, thresholds, repeats) if others else []
    ranked = [(others[n], measurement) for n, measurement in found]
    if not ranked:
        return CopySearch()
    sizes = Counter([other.entry.cluster for other in others])
    search = CopySearch([other for other, _ in ranked], clusters={row.entry.cluster} & sizes.keys())
    search.is_sure = evidence.is_sure(ranked[0][1].evidence, thresholds)
    for other, measurement in ranked:
        if (
            len(search.copies) < thresholds.candidates
            and other.entry.cluster not in search.clusters
        ):
            size = sizes[other.entry.cluster]
            # FastDTW is slow. It runs once at most, and only where this match alone could page.
            is_decisive = not search.copies and size == 1
            search.copies.append(
                _copy(row, other, measurement, size, thresholds, is_timed=is_decisive)
            )
            search.clusters.add(other.entry.cluster)
    return search


def _copy(
    row: Row,
    other: Row,
    measurement: Measurement,
    size: int,
    thresholds: Thresholds,
    *,
    is_timed: bool,
) -> Copy:
    """Cut both rows around their peak. A peak ends a stretch, so most of that lies before it."""
    new = row.clip.cut(measurement.peak.new_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    old = other.clip.cut(measurement.peak.old_end - MATCH_FRAMES // 4, MATCH_FRAMES)
    found = evidence.timed(measurement, new, old, thresholds) if is_timed else measurement.evidence
    if measurement.is_transposed:
        # No telephone system changes a prompt's pitch, so the campaign stage needs no audio.
        return Copy(Linked(Link.SIMILAR, other, evidence=found), 0, size)
    is_sure = evidence.is_sure(found, thresholds)
    share = local_dtw.align(new.signature, old.signature).share if is_sure else 0
    return Copy(Linked(Link.SIMILAR, other, new, old, found), share, size)


def find_disguised_copies(row: Row, rejected: list[Row], thresholds: Thresholds) -> list[Linked]:
    """Find rejected rows that a new one copies in pieces or at a wavering speed, one per cluster.

    Each such likeness is weak. It takes several to be sure, and one fewer is a likely match. Only
    rejected queries are tried, which bounds the cost and the risk: every search for an adversarial
    example begins with rejections.
    """
    needed, found = thresholds.disguised_copies, list[Row]()
    peaks = local_dtw.peaks(row.clip.signature, [other.clip.signature for other in rejected])
    repeats = evidence.count_repeats(np.array([peak.score for peak in peaks]), thresholds)
    ranked = sorted(zip(rejected, peaks, strict=True), key=lambda pair: -pair[1].score)
    for tried, (other, peak) in enumerate(ranked):
        if tried - len(found) > needed or len(found) == needed:
            break
        if evidence.looks_disguised(row.clip, other.clip, peak, repeats, thresholds):
            found.append(other)
    if len(found) < needed - 1:
        return []
    likely = MatchEvidence(thresholds.close_score, MatchRule.DISGUISED)
    return [
        Linked(Link.SIMILAR, other, evidence=likely if len(found) < needed else None)
        for other in {other.entry.cluster: other for other in found}.values()
    ]


def makes_a_pair(copies: list[Copy], thresholds: Thresholds) -> bool:
    """Whether a new row is a sure copy of most of a row that had matched nothing."""
    return any(copy.share > thresholds.pair_share and copy.cluster_size == 1 for copy in copies)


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
