"""Finds the rows whose samples a new row repeats, whole or as a buffer that has grown.

A bucket sees queries in its own order, so what it calls a replay may turn out to be a retry. The
campaign stage has the last word, in `campaign/audio_uses.py`.
"""

from typing import NamedTuple

from msgspec.structs import replace

from dejavox import thresholds
from dejavox.stages.cluster.bucket import Row
from dejavox.stages.cluster.copies import MATCH_FRAMES, as_match
from dejavox.stages.retries import is_retry
from dejavox_schemas.internal import Link, Match, QueryInfo

_BLOCK_HASH_BYTES = 2


class Repeat(NamedTuple):
    row: Row
    """The new row, put in the cluster of the rows that it repeats."""
    matches: list[Match]
    different_audio: list[Row]
    """The rows that it does not repeat."""


def classify_repeat(row: Row, others: list[Row]) -> Repeat:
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
        return Repeat(row, [], different_audio)

    earlier_uses = max(other.earlier_uses for other in repeated) + 1
    may_retry = earlier_uses <= thresholds.MAX_RETRIES
    matches = []
    if buffers:
        shortest = min((other.query for other in buffers), key=lambda other: other.frame_count)
        matches.append(Match(Link.RETRY if may_retry else Link.SIMILAR, query, shortest))
    if same_audio:
        uses = sorted((other.query for other in same_audio), key=lambda other: other.order)
        retried = [use for use in uses if is_retry(query, use, thresholds.RETRY_MS)]
        if retried and may_retry:
            matches.append(Match(Link.RETRY, query, retried[0]))
        else:
            excerpt = row.clip.cut(query.frame_count // 2, MATCH_FRAMES)
            matches.append(as_match(Link.REPLAY, query, uses[0], excerpt, excerpt))
    row = replace(row, cluster=repeated[0].cluster, earlier_uses=earlier_uses)
    return Repeat(row, matches, different_audio)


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
