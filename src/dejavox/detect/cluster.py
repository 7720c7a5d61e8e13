"""Stage 2: a posting meets the others in its bucket, within the window, and matches come out."""

from dataclasses import dataclass

from dejavox.detect import bucket, compare, habits, paper, retries, screen
from dejavox.detect.bucket import Row
from dejavox.detect.rules import Rules
from dejavox.state.table import Table
from dejavox_schemas.internal import KeyKind, Link, Match, Posting


@dataclass(frozen=True)
class Clustered:
    matches: list[Match]
    redelivered: bool
    evicted: int
    """Rows that the bucket's cap pushed out before their time."""


def cluster(posting: Posting, table: Table, rules: Rules) -> Clustered:
    """A redelivered posting meets the same earlier rows again, so it gives the same matches."""
    sighting = posting.sighting
    rows = bucket.read(table, posting.key)
    stored = next((row for row in rows if row.sighting.member == sighting.member), None)
    if stored:
        row = Row(stored.number, stored.sighting, stored.frames, sighting.member)
    else:
        row = Row(rows[0].number + 1 if rows else 0, sighting, posting.frames, sighting.member)
    # The window is by the queries' own times, in either order.
    others = [
        other
        for other in rows
        if other.number < row.number
        and abs(other.sighting.time_ms - row.sighting.time_ms) <= rules.window_ms
    ]

    evicted = 0
    if rules.profile == "paper":
        matches = _as_published(row, others, rules)
    else:
        matches = _by_default(row, others, posting.kind, rules)
        if not stored:
            stale_before_ms = sighting.time_ms - rules.window_ms
            evicted = bucket.evict(table, posting.key, posting.kind, [row, *rows], stale_before_ms)
    bucket.write(table, posting.key, stored or row)
    return Clustered(matches, stored is not None, evicted)


def warm_up(rules: Rules) -> None:
    """Run the compiled loops once, so that no posting waits for the compiler."""
    blank = bytes(640)
    if rules.profile == "paper":
        paper.is_similar(blank, blank, rules.paper_distance)
    else:
        screen.screen(blank, [blank])
        screen.align(blank, blank)


def _as_published(row: Row, others: list[Row], rules: Rules) -> list[Match]:
    """Single linkage: one match into a cluster is as good as many."""
    joined: dict[int, Match] = {}
    for other in others:
        if other.cluster not in joined and paper.is_similar(
            other.frames, row.frames, rules.paper_distance
        ):
            joined[other.cluster] = Match(Link.SIMILAR, row.sighting, other.sighting)
    row.cluster = min(joined, default=row.cluster)
    return list(joined.values())


def _by_default(row: Row, others: list[Row], kind: KeyKind, rules: Rules) -> list[Match]:
    if not row.frames:
        return habits.unscorable(row, others)
    matches, others = retries.settle(row, [other for other in others if other.frames])
    if others:
        matches += compare.copies(row, others, kind, rules)
    if kind is KeyKind.SPEAKER:
        matches += habits.pairs(row, others)
    return matches
