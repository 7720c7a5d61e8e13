"""How the `default` profile decides which rows of a bucket a new row is a copy of."""

import math
from collections import Counter

from dejavox.detect import close_call, signature
from dejavox.detect.bucket import SPEAKER_ROWS, Row
from dejavox.detect.rules import Rules
from dejavox.detect.screen import align, screen
from dejavox_schemas.internal import KeyKind, Link, Match

# The best of n genuine repeats scores about this much more for each factor of e in n. The bar for
# a close call rises to match, so a customer who calls all day is no likelier to be flagged.
_SCORE_PER_E = 25
# Genuine repeats do not agree this well, so a very short clip needs no higher score than that.
_TIGHT_AGREEMENT = 0.75
# FastDTW takes milliseconds. A bucket whose rows have cost this many calls gets no more.
_FASTDTW_CALLS = 6
_CLUSTERS_JOINED = 3
# Rows are tried best first, until this many have fallen short.
_MISSES = 2
# A match is aligned, and passed on, as up to 8 s of each signature.
MATCH_FRAMES = 256
# In a flood, the latest copies find the next one as well as a full bucket would, and cost far less.
# This many earlier ones stay, once a match spans that share of one: for a tight match, or not.
_KEPT_AND_SHARE = {True: (1, 0.8), False: (3, 0.5)}


def copies(
    row: Row, others: list[Row], kind: KeyKind, rules: Rules
) -> tuple[list[Match], list[Row]]:
    """Match `row` with the closest row of each cluster that it is a copy of.

    Also returns the rows that it can stand in for, once more have come than a bucket holds.
    """
    found = screen(row.frames, [other.frames for other in others])
    close = [
        (hit, other)
        for hit, other in zip(found, others, strict=True)
        if hit[0] >= rules.close_score
    ]
    if not close:
        return [], []
    close.sort(key=lambda pair: -pair[0][0])
    sizes = Counter([other.cluster for other in others])
    close_bar = rules.close_score + _SCORE_PER_E * math.log(len(others))
    calls_left = _FASTDTW_CALLS - sum(other.refereed for other in others)
    joined = {row.cluster} & sizes.keys()
    matches: list[Match] = []
    kept = misses = 0
    for (score, new_end, old_end), other in close:
        if len(matches) == _CLUSTERS_JOINED or misses == (1 if kept else _MISSES):
            break
        if other.cluster in joined:
            continue
        new = signature.cut(row.frames, new_end - MATCH_FRAMES // 4, MATCH_FRAMES)
        old = signature.cut(other.frames, old_end - MATCH_FRAMES // 4, MATCH_FRAMES)
        alignment = align(new, old)
        tight = alignment.agreement >= _TIGHT_AGREEMENT
        enough, share = _KEPT_AND_SHARE[tight]
        if row.number >= SPEAKER_ROWS and alignment.share >= share:
            kept = kept or enough
        if score < rules.match_score and not tight:
            if score < close_bar or not _may_be_close(row, other, kind):
                misses += 1
                continue
            if rules.fastdtw and sizes[other.cluster] < rules.opens_at:
                if row.refereed or calls_left <= 0:
                    continue
                row.refereed = True
                if not close_call.keeps_time(new, old, alignment):
                    continue
        # A shared prompt is tight too, but it is the lesser part of its clip.
        row.paired |= tight and alignment.share > 0.5 and sizes[other.cluster] == 1
        joined.add(other.cluster)
        matches.append(Match(Link.SIMILAR, row.sighting, other.sighting, new, old))
    row.cluster = min(joined, default=row.cluster)
    if not kept:
        return matches, []
    # A row stays if a replay finding may yet need it, or if it counts against FastDTW's budget.
    kin = [o for _, o in close if not (o.repeats or o.sighting.accepted or o.refereed)]
    return matches, sorted(kin, key=lambda other: -other.number)[kept:]


def _may_be_close(row: Row, other: Row, kind: KeyKind) -> bool:
    """One person's repeats are weighed only in their own bucket, which knows how many there are."""
    speaker = row.sighting.speaker
    return kind is KeyKind.SPEAKER or speaker != other.sighting.speaker
