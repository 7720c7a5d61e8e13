"""Sounds that two clips share without being copies, such as a prompt before different speech."""

import numpy as np

from dejavox import thresholds
from dejavox.features import signature
from dejavox.features.signature import Signature
from dejavox.matching.local_dtw import Alignment, align, peaks
from dejavox.rules import Rules
from dejavox_schemas.internal import QueryInfo


def without(clip: Signature, sound: Signature, rules: Rules) -> Signature:
    """`clip`, blanked only where `sound` is heard: half of a prompt must not hide what follows."""
    for _ in range(thresholds.PROMPT_PARTS):
        (peak,) = peaks(clip, [sound])
        if peak.score < rules.close_score:
            break
        # The sound may be minutes long, so only the stretch around the peak is aligned.
        found = align(clip, signature.cut(sound, peak.old_end, 4 * signature.frame_count(clip)))
        clip = _blank(clip, found.new[0], found.new[-1])
    return clip


def excerpt(new: Signature, alignment: Alignment) -> Signature:
    """The part of `new` that matched, with two steps to spare at each end."""
    first, last = _core(alignment)
    start, stop = alignment.new[max(first - 2, 0)], alignment.new[last:][:3][-1] + 1
    return new[start * signature.FRAME_BYTES : stop * signature.FRAME_BYTES]


def is_minor_part(
    queries: tuple[QueryInfo, QueryInfo],
    new: Signature,
    old: Signature,
    alignment: Alignment,
    rules: Rules,
) -> bool:
    """Whether what two clips share is the lesser part of each, and the rest is unrelated speech."""
    if not alignment.score or _shared_key_span(*queries) >= thresholds.PROMPT_SHARE:
        return False
    # A room's tail matches nothing, and can be a third of a reverberant copy.
    reverberant = alignment.agreement < thresholds.CLEAN_AGREEMENT
    own_bands = max(thresholds.OWN_SPEECH_BANDS, reverberant * signature.marked_bands(new) / 3)
    middle = sum(_core(alignment)) // 2
    lag = int(alignment.new[middle] - alignment.old[middle])

    shared_frames = 0
    for _ in range(thresholds.PROMPT_PARTS):
        first, last = _core(alignment)
        shared_frames += last - first + 1
        if shared_frames >= thresholds.PROMPT_SHARE * min(query.frame_count for query in queries):
            return False
        new = _blank(new, alignment.new[first], alignment.new[last])
        old = _blank(old, alignment.old[first], alignment.old[last])
        if (alignment := align(new, old)).score < rules.match_score:
            break

    return (
        all(
            signature.marked_bands(rest) >= own_bands
            or len(_anchor_keys(query)) >= thresholds.OWN_SPEECH_ANCHORS
            for query, rest in zip(queries, (new, old), strict=True)
        )
        and _agreement_at(lag, new, old) < thresholds.UNRELATED_AGREEMENT
    )


def _blank(clip: Signature, first: int, last: int) -> Signature:
    return signature.blank(clip, first - thresholds.BLUR_FRAMES, last + 1 + thresholds.BLUR_FRAMES)


def _core(alignment: Alignment) -> tuple[int, int]:
    """The first and last of the steps that earn the middle 90% of the score.

    The path's own ends say little, because a path runs on through silence for free.
    """
    running = np.maximum.accumulate(alignment.running)
    first, last = np.searchsorted(running, [0.05 * running[-1], 0.95 * running[-1]])
    return int(first), int(last)


def _agreement_at(lag: int, new: Signature, old: Signature) -> float:
    """How well the whole of both signatures agrees, with `new` that many frames later."""
    a, b = signature.unpack(new)[max(lag, 0) :], signature.unpack(old)[max(-lag, 0) :]
    products = a[: len(b)] * b[: len(a)]
    return int(products.sum()) / max(int(np.count_nonzero(products)), thresholds.OWN_SPEECH_BANDS)


def _shared_key_span(a: QueryInfo, b: QueryInfo) -> float:
    """The share of `a` that lies between the first and the last key that both clips have.

    A match carries only a few seconds of a long clip, so this is the only view of the whole.
    """
    keys, others = _anchor_keys(a), _anchor_keys(b)
    if min(len(keys), len(others)) < thresholds.SPREAD_ANCHORS:
        return 0.0
    common = np.flatnonzero(np.isin(keys, others))
    return float(common[-1] - common[0] + 1) / len(keys) if len(common) else 0.0


def _anchor_keys(query: QueryInfo) -> np.typing.NDArray[np.uint32]:
    return np.frombuffer(query.anchor_keys, "<u4")
