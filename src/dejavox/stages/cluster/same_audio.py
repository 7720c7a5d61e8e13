"""Finds the rows whose samples a new row repeats, whole or as a buffer that has grown.

A home sees queries in its own order, so what it calls a replay may turn out to be a retry. The
campaign stage has the last word, in `campaign/audio_uses.py`.
"""

from typing import NamedTuple

from dejavox import thresholds
from dejavox.stages.cluster.rows import MATCH_FRAMES, Linked, Row
from dejavox.stages.retries import is_retry
from dejavox_schemas.internal import Link, QueryInfo

_BLOCK_HASH_BYTES = 2


class Repeats(NamedTuple):
    repeated: list[Row]
    different_audio: list[Row]
    earlier_uses: int
    links: list[Linked]


def find_repeats(row: Row, others: list[Row], *, is_one_sender: bool) -> Repeats:
    """Only one sender's bucket can count retries, so elsewhere the same audio goes as a replay."""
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
    may_retry = earlier_uses <= thresholds.MAX_RETRIES
    links = []
    if buffers:
        shortest = min(buffers, key=lambda other: other.query.frame_count)
        links.append(Linked(Link.RETRY if may_retry else Link.SIMILAR, shortest))
    if same_audio:
        uses = sorted(same_audio, key=lambda other: other.query.order)
        retried = [use for use in uses if is_retry(query, use.query, thresholds.RETRY_MS)]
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
