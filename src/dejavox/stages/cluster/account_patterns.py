"""What one account's recent queries show together, when no three of them are alike."""

from dejavox import thresholds
from dejavox.stages.cluster.bucket import Row
from dejavox.stages.cluster.copies import Candidate
from dejavox_schemas.internal import Link, Match


def makes_a_pair(copies: list[Candidate]) -> bool:
    """Whether a new row is a tight copy of most of a row that had matched nothing."""
    return any(
        copy.is_tight and copy.alignment.share > thresholds.PAIR_SHARE and copy.cluster_size == 1
        for copy in copies
    )


def pairs(row: Row, others: list[Row]) -> list[Match]:
    """Join a new pair to the account's earlier ones, once there are too many to be retries.

    Gradient estimation sends each perturbation twice, added and subtracted. An attacker who draws a
    new disguise for each such pair never makes a cluster of three, but still makes pairs.
    """
    if not row.paired:
        return []

    def separate_pairs(rows: list[Row]) -> list[Row]:
        return [other for other in rows if other.paired and other.cluster != row.cluster]

    found = separate_pairs(others[: thresholds.BURST_QUERIES - 1])
    if len(found) + 1 < thresholds.PAIRS_IN_A_BURST:
        found = separate_pairs(others)
        if len(found) + 1 < thresholds.PAIRS_IN_A_BUCKET:
            return []
    named = found[: thresholds.PAIRS_IN_A_BUCKET - 1]
    return [Match(Link.PAIRED, row.query, other.query) for other in named]


def unscorable(row: Row, others: list[Row]) -> list[Match]:
    """Report an account at which many queries, and most of the recent ones, hold no speech."""
    by_audio = {other.query.audio_hash: other for other in others if not other.features}
    by_audio.pop(row.query.audio_hash, None)
    if len(by_audio) + 1 < thresholds.UNSCORABLE_QUERIES:
        return []
    since = min(other.number for other in by_audio.values())
    if sum(other.number > since for other in others if other.features) > len(by_audio):
        return []
    # The query that reaches the threshold names all of the others. Later ones need name only one.
    just_reached = len(by_audio) + 1 == thresholds.UNSCORABLE_QUERIES
    named = list(by_audio.values())[: None if just_reached else 1]
    return [Match(Link.UNSCORABLE, row.query, other.query) for other in named]
