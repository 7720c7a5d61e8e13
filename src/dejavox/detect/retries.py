"""Tells an honest retry from a replay. Both send audio that was sent before, unchanged."""

import msgspec

from dejavox.detect import signature
from dejavox.detect.bucket import Row
from dejavox.detect.compare import MATCH_FRAMES
from dejavox_schemas.internal import Link, Match, Sighting

_RETRY_MS = 5 * 60_000
_MAX_RETRIES = 10


def settle(row: Row, others: list[Row]) -> tuple[list[Match], list[Row]]:
    """Make `row` a retry or a replay where it is one. Returns that, and the other rows."""
    new = row.sighting
    twins = [other for other in others if _same_audio(new, other.sighting)]
    if not twins:
        return [], others
    rest = [other for other in others if not _same_audio(new, other.sighting)]
    row.repeats = max(twin.repeats for twin in twins) + 1
    retried = next((twin for twin in twins if _is_retry(new, twin.sighting)), None)
    if retried and row.repeats <= _MAX_RETRIES:
        row.cluster = retried.cluster
        row.sighting = msgspec.structs.replace(new, take=retried.sighting.take)
        return [Match(Link.RETRY, row.sighting, retried.sighting)], rest

    sender = new.speaker or new.call
    own = next((t for t in twins if (t.sighting.speaker or t.sighting.call) == sender), None)
    twin = own or twins[0]
    row.cluster, old = twin.cluster, twin.sighting
    if new.digest != old.digest:
        return [Match(Link.SIMILAR, new, old)], rest  # A buffer that has grown too many times.
    # One sender's uses share a take. The later gets its own, whichever of them arrived first.
    if own and new.order >= old.order:
        row.sighting = new = msgspec.structs.replace(new, take=new.member)
    elif own:
        old = msgspec.structs.replace(old, take=old.member)
    frames = signature.cut(row.frames, new.length // 2, MATCH_FRAMES)
    return [Match(Link.REPLAY, new, old, frames, frames)], rest


def _same_audio(a: Sighting, b: Sighting) -> bool:
    return a.digest == b.digest or (
        bool(a.call) and a.call == b.call and _grows(a.blocks, b.blocks)
    )


def _grows(a: bytes, b: bytes) -> bool:
    """The shorter one's last block is let off: a resampler or a codec ends it differently."""
    shorter, longer = sorted((a, b), key=len)
    return 2 < len(shorter) < len(longer) and longer.startswith(shorter[:-2])


def _is_retry(a: Sighting, b: Sighting) -> bool:
    if a.call and a.call == b.call:
        return True
    return bool(a.speaker) and a.speaker == b.speaker and abs(a.time_ms - b.time_ms) <= _RETRY_MS
