"""Brings together two queries whose excerpts are alike, and compares them in full."""

from dejavox import thresholds
from dejavox.features.clip import Clip
from dejavox.rules import Rules
from dejavox.stages.cluster import copies, same_audio
from dejavox.stages.cluster.bucket import HomeEntry
from dejavox.stages.cluster.home_bucket import HomeBuckets
from dejavox.stages.cluster.homes import Homes, StoredQuery
from dejavox.stages.cluster.rows import MATCH_FRAMES, Row
from dejavox.stages.outputs import Output
from dejavox_schemas.internal import Comparison, QueryInfo, Referral, Spot


def forward(referral: Referral, homes: Homes, buckets: HomeBuckets) -> list[Output]:
    """At the new query's home."""
    new, old = homes.get(referral.new.number), referral.old
    if not new:
        return []
    if new.bucket and old.partition == homes.partition and buckets.holds(new.bucket, old.number):
        return []
    query, clip = homes.for_a_match(referral.new.number, new.query), _around(referral.new_spot, new)
    return [Comparison(query, clip, old, referral.old_spot, referral.repeats)]


def compare(comparison: Comparison, homes: Homes, rules: Rules) -> list[Output]:
    """At the old query's home."""
    new, old = comparison.new, homes.get(comparison.old.number)
    if not old or old.query.query_hash == new.query_hash:
        return []
    row = _row(1, new, Clip(*comparison.features))
    other = _row(0, old.query, _around(comparison.old_spot, old))
    links = same_audio.find_repeats(row, [other], is_one_sender=False).links
    if not links:
        repeats = _repeats(new, old.query, comparison.repeats)
        links = copies.find_copies(row, [other], rules, repeats).links
    return [
        link.as_match(new, homes.for_a_match(comparison.old.number, old.query)) for link in links
    ]


def _around(spot: Spot, stored: StoredQuery) -> Clip:
    return Clip(*stored.views[spot.view]).cut((spot.start + spot.stop) // 2, MATCH_FRAMES)


def _row(number: int, query: QueryInfo, clip: Clip) -> Row:
    return Row(HomeEntry(0, number, number, query.time_ms, 0, clip.frame_count), query, clip)


def _repeats(new: QueryInfo, old: QueryInfo, under_the_key: int) -> int:
    """How many other times the same person may have said the same thing.

    A key's bucket holds only the few that are most alike. For one account's queries this assumes
    the worst, and leaves the rest to the account's bucket. Queries with no account may or may not
    be one person's.
    """
    if new.speaker != old.speaker:
        return under_the_key
    return thresholds.SPEAKER_BUCKET_ROWS // (1 if new.speaker else 2)
