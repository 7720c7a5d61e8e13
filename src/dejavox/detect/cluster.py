"""Stage 2: a posting meets the others in its bucket, within the window, and matches come out."""

from msgspec import Struct

from dejavox.detect import bucket, compare, habits, paper, retries, screen
from dejavox.detect.bucket import Row
from dejavox.detect.rules import Rules
from dejavox.state.table import Table
from dejavox_schemas.internal import KeyKind, Link, Match, Posting


class Clustered(Struct, frozen=True):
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

    stale_before_ms = sighting.time_ms - rules.window_ms
    if rules.profile == "paper":
        matches, spare, evicted = _as_published(row, others, rules), list[Row](), list[Row]()
    else:
        matches, spare = _by_default(row, others, posting.kind, rules)
        staying = [other for other in rows if other not in spare] if spare else rows
        evicted = bucket.overflow(posting.kind, [row, *staying], stale_before_ms)
    if stored:
        bucket.write(table, posting.key, stored)
        return Clustered(matches, True, 0)
    bucket.add(table, posting.key, row, rows, spare + evicted)
    return Clustered(matches, False, sum(r.sighting.time_ms >= stale_before_ms for r in evicted))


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


def _by_default(
    row: Row, others: list[Row], kind: KeyKind, rules: Rules
) -> tuple[list[Match], list[Row]]:
    """The matches, and the rows that `row` can stand in for."""
    spare: list[Row] = []
    if not row.frames:
        return habits.unscorable(row, others), spare
    matches, others = retries.settle(row, [other for other in others if other.frames])
    if others:
        similar, spare = compare.copies(row, others, kind, rules)
        matches += similar
    if kind is KeyKind.SPEAKER:
        matches += habits.pairs(row, others)
    return matches, spare
