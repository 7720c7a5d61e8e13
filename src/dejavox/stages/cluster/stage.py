"""Compares a posting with its bucket, stores it there, and reports the matches."""

from typing import NamedTuple

from msgspec.structs import replace

from dejavox.features.clip import Clip
from dejavox.matching import local_dtw, paper, waveform
from dejavox.rules import Rules
from dejavox.stages.cluster import account_patterns, bucket, copies, eviction, same_audio
from dejavox.stages.cluster.bucket import Row
from dejavox.stages.outputs import Evicted, Output, Redelivered
from dejavox.state.table import Table
from dejavox_schemas.internal import KeyKind, Link, Match, Message, Posting


class _Compared(NamedTuple):
    row: Row
    """The new row as it is to be stored, now that its cluster is known."""
    matches: list[Match]
    redundant_rows: list[Row]
    """Earlier rows that the new one can stand in for."""


class ClusterStage:
    def __init__(self, table: Table, rules: Rules) -> None:
        self._table, self._rules = table, rules

    def process(self, message: Message, time_ms: int) -> list[Output]:
        """Matching goes by the queries' own times, so this stage has no use for ticks."""
        return self._add(message) if isinstance(message, Posting) else []

    def _add(self, posting: Posting) -> list[Output]:
        """A redelivered posting meets the same earlier rows again, and gives the same matches."""
        table, rules, query = self._table, self._rules, posting.query
        rows = bucket.read(table, posting.key)
        stored = next((row for row in rows if row.query.query_hash == query.query_hash), None)
        if stored:
            row = Row(
                stored.number, stored.query, stored.features, query.query_hash, sketch=stored.sketch
            )
        else:
            number = rows[0].number + 1 if rows else 0
            row = Row(number, query, posting.features, query.query_hash, sketch=posting.sketch)
        earlier = [
            other
            for other in rows
            if other.number < row.number
            and abs(other.query.time_ms - row.query.time_ms) <= rules.window_ms
        ]
        compare = _compare_as_published if rules.profile == "paper" else _compare
        row, matches, redundant_rows = compare(row, earlier, posting.kind, rules)
        if stored:
            bucket.write(table, posting.key, stored)  # This renews the row's expiry.
            return [*matches, Redelivered()]

        stale_before_ms, overflow = query.time_ms - rules.window_ms, list[Row]()
        if rules.profile != "paper":
            leaving = {other.number for other in redundant_rows}
            staying = [other for other in rows if other.number not in leaving]
            overflow = eviction.overflow(posting.kind, [row, *staying], stale_before_ms)
        bucket.add(table, posting.key, row, rows, redundant_rows + overflow)
        early = sum(other.query.time_ms >= stale_before_ms for other in overflow)
        return [*matches, Evicted(early)] if early else [*matches]


def warm_up(rules: Rules) -> None:
    """Run the compiled loops once, so that no posting waits for the compiler."""
    blank = bytes(640)
    if rules.profile == "paper":
        paper.is_similar(blank, blank, rules.paper_distance)
    else:
        clip = Clip(blank, bytes(64))
        waveform.correlate(clip, [clip], local_dtw.peaks(blank, [blank]))
        local_dtw.align(blank, blank)


def _compare(row: Row, earlier: list[Row], kind: KeyKind, rules: Rules) -> _Compared:
    """The `default` profile looks for the same audio, then for altered copies, then for pairs."""
    if not earlier:
        return _Compared(row, [], [])
    if not row.features:
        return _Compared(row, account_patterns.unscorable(row, earlier), [])

    repeat = same_audio.classify_repeat(row, [other for other in earlier if other.features])
    row, matches, different = repeat.row, repeat.matches, repeat.different_audio
    search = copies.find_copies(row, different, kind, rules)
    if search.near_copies:
        row = replace(
            row,
            cluster=min(search.clusters, default=row.cluster),
            paired=account_patterns.makes_a_pair(search.copies),
            used_fastdtw=search.used_fastdtw,
        )
        matches += [
            copies.as_match(Link.SIMILAR, row.query, copy.other.query, copy.new, copy.old)
            for copy in search.copies
        ]
    if kind is KeyKind.SPEAKER:
        matches += account_patterns.pairs(row, different)
    return _Compared(row, matches, eviction.redundant_rows(row, search))


def _compare_as_published(row: Row, earlier: list[Row], kind: KeyKind, rules: Rules) -> _Compared:
    """The `paper` profile uses single linkage: one match into a cluster is as good as many."""
    joined: dict[int, Match] = {}
    for other in earlier:
        if other.cluster not in joined and paper.is_similar(
            other.features, row.features, rules.paper_distance
        ):
            joined[other.cluster] = Match(Link.SIMILAR, row.query, other.query)
    return _Compared(replace(row, cluster=min(joined, default=row.cluster)), [*joined.values()], [])
