"""Near-identical pairs at one account, which show probing even when no three queries are alike.

Gradient estimation sends each perturbation twice, added and subtracted. An attacker who draws a new
disguise for each such pair never makes a cluster of three, but still makes pairs.
"""

from dejavox import thresholds
from dejavox.stages.cluster.copies import Candidate
from dejavox.stages.cluster.rows import Linked, Row
from dejavox_schemas.internal import Link


def makes_a_pair(copies: list[Candidate]) -> bool:
    """Whether a new row is a tight copy of most of a row that had matched nothing."""
    return any(
        copy.is_tight and copy.alignment.share > thresholds.PAIR_SHARE and copy.cluster_size == 1
        for copy in copies
    )


def earlier_pairs(row: Row, others: list[Row]) -> list[Linked]:
    """Join a new pair to the account's earlier ones, once there are too many to be retries."""

    def separate_pairs(rows: list[Row]) -> list[Row]:
        return [r for r in rows if r.entry.paired and r.entry.cluster != row.entry.cluster]

    found = separate_pairs(others[: thresholds.BURST_QUERIES - 1])
    if len(found) + 1 < thresholds.PAIRS_IN_A_BURST:
        found = separate_pairs(others)
        if len(found) + 1 < thresholds.PAIRS_IN_A_BUCKET:
            return []
    return [Linked(Link.PAIRED, other) for other in found[: thresholds.PAIRS_IN_A_BUCKET - 1]]
