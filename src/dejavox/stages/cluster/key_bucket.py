"""Files an excerpt under its anchored key, and refers the queries whose excerpts are like it."""

from dejavox import thresholds
from dejavox.matching import local_dtw
from dejavox.rules import Rules
from dejavox.stages.cluster import bucket, eviction
from dejavox.stages.cluster.bucket import KeyEntry
from dejavox.stages.outputs import Evicted, Output
from dejavox.state.table import Table
from dejavox_schemas.internal import KeyPosting, Referral


def add(posting: KeyPosting, table: Table, rules: Rules) -> list[Output]:
    """A posting that comes again meets the same earlier entries, and gives the same referrals."""
    key, address, time_ms = posting.key, posting.address, posting.time_ms
    entries = bucket.read(table, key, KeyEntry)
    if not entries:
        bucket.write(table, key, KeyEntry(0, 0, 0, time_ms, address, posting.spot, posting.excerpt))
        return []
    stored = next((other for other in entries if other.address == address), None)
    number = stored.number if stored else entries[0].number + 1
    earlier = [
        other
        for other in entries
        if other.number < number and abs(other.time_ms - time_ms) <= rules.window_ms
    ]
    peaks = local_dtw.peaks(posting.excerpt, [other.excerpt for other in earlier])
    alike = [
        (peak.score, other)
        for peak, other in zip(peaks, earlier, strict=True)
        if peak.score >= thresholds.ALIKE_SCORE
    ]
    copies = [other for score, other in alike if score >= rules.close_score]
    referred = _to_refer(copies, alike)
    outputs: list[Output] = [
        Referral(address, posting.spot, other.address, other.spot, len(alike) - 1)
        for other in referred
    ]
    if not stored:
        cluster = min((other.cluster for other in referred), default=number)
        entry = KeyEntry(0, number, cluster, time_ms, address, posting.spot, posting.excerpt)
        redundant, stale_before_ms = eviction.redundant(copies), time_ms - rules.window_ms
        overflow = [] if redundant else eviction.overflow_of_key([entry, *entries], stale_before_ms)
        bucket.add(table, key, entry, entries, redundant + overflow)
        outputs += [Evicted() for other in overflow if other.time_ms >= stale_before_ms]
    return outputs


def _to_refer(copies: list[KeyEntry], alike: list[tuple[float, KeyEntry]]) -> list[KeyEntry]:
    """The newest plain copy in each cluster, and then the most alike of the other clusters.

    All of a query's keys agree on which copy is the newest, so a flood costs one comparison each.
    """
    newest = {entry.cluster: entry for entry in reversed(copies)}
    bar = min(thresholds.ALIKE_SCORE * (len(alike) + 1) / 2, thresholds.EXCERPT_SCORE)
    likely = [
        entry
        for score, entry in sorted(alike, key=lambda pair: -pair[0])
        if score >= bar and entry.cluster not in newest
    ]
    return [*newest.values(), *likely][: thresholds.CANDIDATES]
