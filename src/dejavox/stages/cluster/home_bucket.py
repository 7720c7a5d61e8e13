"""Compares a query with the latest ones of its account or call, and adds it to their bucket."""

from typing import NamedTuple

from dejavox import thresholds
from dejavox.matching import paper
from dejavox.rules import Rules
from dejavox.stages.cluster import bucket, copies, eviction, pairs, rows, same_audio, shifted_copies
from dejavox.stages.cluster.bucket import HomeEntry
from dejavox.stages.cluster.failures import Failures
from dejavox.stages.cluster.homes import Homes
from dejavox.stages.cluster.rows import Linked, Row
from dejavox.stages.outputs import Evicted, Output
from dejavox.state.table import Table
from dejavox_schemas.internal import KeyKind, Link, Posting


class _Compared(NamedTuple):
    links: list[Linked]
    redundant: list[HomeEntry]
    """Earlier entries that the new one can stand in for."""


class HomeBuckets:
    def __init__(
        self, table: Table, homes: Homes, failures: Failures, rules: Rules, *, is_partial: bool
    ) -> None:
        self._table, self._homes, self._failures, self._rules = table, homes, failures, rules
        # With only the latest history, an account may have any number of repeats that are unseen.
        self._repeats = thresholds.SPEAKER_BUCKET_ROWS if is_partial else None

    def add(self, posting: Posting, stored_as: int, *, is_new: bool) -> list[Output]:
        """A query that comes again meets the same earlier ones, and gives the same matches."""
        query, clip, window_ms = (
            posting.query,
            rows.end_to_end(posting.views),
            self._rules.window_ms,
        )
        entries = bucket.read(self._table, posting.key, HomeEntry)
        number = entries[0].number + 1 if entries else 0
        number = next((other.number for other in entries if other.stored_as == stored_as), number)
        entry = HomeEntry(0, number, number, query.time_ms, stored_as, clip.frame_count)
        earlier = [
            Row(other, stored.query, rows.end_to_end(stored.views))
            for other in entries
            if other.number < number and abs(other.time_ms - query.time_ms) <= window_ms
            if (stored := self._homes.get(other.stored_as))
        ]
        is_paper = self._rules.profile == "paper"
        compare = self._compare_as_published if is_paper else self._compare
        links, evicted = compare(Row(entry, query, clip), earlier) if earlier else ([], [])
        outputs: list[Output] = [
            link.as_match(
                self._homes.for_a_match(stored_as, query),
                self._homes.for_a_match(link.other.entry.stored_as, link.other.query),
            )
            for link in links
        ]
        if posting.kind is KeyKind.SPEAKER and any(each.link is not Link.RETRY for each in links):
            self._failures.note_copy(query)
        if is_new:
            stale_before_ms = query.time_ms - window_ms
            staying = [entry, *(other for other in entries if other not in evicted)]
            overflow = [] if is_paper else eviction.overflow_of_home(staying, stale_before_ms)
            bucket.add(self._table, posting.key, entry, entries, evicted + overflow)
            outputs += [Evicted() for other in overflow if other.time_ms >= stale_before_ms]
        return outputs

    def holds(self, key: bytes, stored_as: int) -> bool:
        """Whether that query is still in the bucket, and so has met every later one there."""
        return any(e.stored_as == stored_as for e in bucket.read(self._table, key, HomeEntry))

    def _compare(self, row: Row, earlier: list[Row]) -> _Compared:
        """The `default` profile looks for the same audio, then altered copies, then pairs."""
        entry, repeats = row.entry, same_audio.find_repeats(row, earlier, is_one_sender=True)
        if repeats.repeated:
            entry.cluster = repeats.repeated[0].entry.cluster
            entry.earlier_uses = repeats.earlier_uses
        search = copies.find_copies(row, repeats.different_audio, self._rules, self._repeats)
        shifted = [] if search.clusters else self._shifted_copies(row, repeats.different_audio)
        clusters = search.clusters or {other.entry.cluster for other in shifted}
        entry.cluster = min(clusters, default=entry.cluster)
        entry.paired = pairs.makes_a_pair(search.copies)
        paired = pairs.earlier_pairs(row, repeats.different_audio) if entry.paired else []
        is_flood = any(copy.alignment.share >= thresholds.FLOOD_SHARE for copy in search.copies)
        # A row stays if a replay finding may yet need it.
        spare = (r for r in search.near_copies if not (r.query.accepted or r.entry.earlier_uses))
        redundant = eviction.redundant(r.entry for r in spare) if is_flood else []
        copied = search.links + [Linked(Link.SIMILAR, other) for other in shifted]
        return _Compared(repeats.links + copied + paired, redundant)

    def _shifted_copies(self, row: Row, earlier: list[Row]) -> list[Row]:
        stored_as = self._failures.rejected(row.query)
        rejected = [other for other in earlier if other.entry.stored_as in stored_as]
        return shifted_copies.find(row, rejected)

    def _compare_as_published(self, row: Row, earlier: list[Row]) -> _Compared:
        """The `paper` profile uses single linkage: one match into a cluster is as good as many."""
        joined: dict[int, Linked] = {}
        for other in earlier:
            if other.entry.cluster not in joined and paper.is_similar(
                other.clip.signature, row.clip.signature, self._rules.paper_distance
            ):
                joined[other.entry.cluster] = Linked(Link.SIMILAR, other)
        row.entry.cluster = min(joined, default=row.entry.cluster)
        return _Compared([*joined.values()], [])
