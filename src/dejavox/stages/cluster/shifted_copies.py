"""Which of an account's rejected queries a new one is a copy of, at another speed or in pieces.

This search costs more than `copies.py` and is less sure, so it waits until the verifier has
rejected a few queries at the account. Every search for an adversarial example begins that way.
"""

from dejavox import thresholds
from dejavox.features.signature import Signature
from dejavox.matching import local_dtw, pitch_shift
from dejavox.matching.local_dtw import Peak
from dejavox.stages.cluster.rows import Row

# Frames: 2 s. Any longer costs more, and gives unrelated speech more chances to score.
_FRAMES = 64


def find(row: Row, rejected: list[Row]) -> list[Row]:
    """A row from each cluster that it joins. One likeness is too weak here, so it takes several."""
    if len(rejected) < thresholds.SHIFTED_COPIES:
        return []
    peaks = local_dtw.peaks(row.clip.signature, [other.clip.signature for other in rejected])
    repeats = max(sum(peak.score >= thresholds.ALIKE_SCORE for peak in peaks) - 1, 0)
    by_chance = thresholds.SCORE_PER_REPEAT * repeats
    ranked = sorted(zip(rejected, peaks, strict=True), key=lambda pair: -pair[1].score)
    found: list[Row] = []
    for tried, (other, peak) in enumerate(ranked):
        if tried - len(found) > thresholds.SHIFTED_COPIES:
            break
        new, old = row.clip.cut(peak.new_end, _FRAMES), other.clip.cut(peak.old_end, _FRAMES)
        if _margin(new.signature, old.signature, peak) >= by_chance:
            found.append(other)
        if len(found) == thresholds.SHIFTED_COPIES:
            return list({other.entry.cluster: other for other in found}.values())
    return []


def _margin(new: Signature, old: Signature, peak: Peak) -> float:
    """How far the gain from moving the pitch, or that from reordering, is beyond what a copy needs.

    The two are never added, since a caller who reads out digits in a new order has some of each.
    """
    in_order, in_any_order = pitch_shift.scores(new, old)
    perfect = min(local_dtw.peaks(clip, [clip])[0].score for clip in (new, old))
    needed = max(thresholds.SHIFT_GAIN, thresholds.SHIFT_SHARE * perfect)
    return max(in_order - peak.score, in_any_order - in_order) - needed
