"""Takes each of the cluster stage's messages to the code that handles it."""

from dejavox.features.signature import FRAME_BYTES
from dejavox.rules import Rules
from dejavox.stages.cluster import index
from dejavox.stages.cluster.accounts import Accounts, entry_of
from dejavox.stages.cluster.home_bucket import HomeBuckets
from dejavox.stages.cluster.queries import Queries, StoredQuery, number_of
from dejavox.stages.cluster.results import ResultJoin
from dejavox.stages.decisions import Decided
from dejavox.stages.outputs import Output, Redelivered
from dejavox.state.table import Table
from dejavox_schemas.internal import (
    Address,
    Comparison,
    Decision,
    IdPosting,
    KeyKind,
    KeyPosting,
    Match,
    Message,
    OneShotResult,
    Posting,
    Referral,
)


class ClusterStage:
    def __init__(
        self, table: Table, rules: Rules, partition: int = 0, *, is_partial: bool = False
    ) -> None:
        """Work on one partition's table. `is_partial` says that it has only the latest history."""
        self._table, self._rules = table, rules
        self._queries, self._results = Queries(table, partition), ResultJoin(table)
        self._accounts = Accounts(table, self._queries, rules)
        self._buckets = HomeBuckets(
            table, self._queries, self._accounts, rules, is_partial=is_partial
        )

    def process(self, message: Message, time_ms: int) -> list[Output]:
        """Handle one message. Matching goes by the queries' own times, so ticks are ignored."""
        match message:
            case KeyPosting():
                return index.add(message, self._table, self._rules)
            case Posting():
                return self._on_posting(message)
            case IdPosting():
                return self._results.add_query(message)
            case Referral():
                return index.forward(message, self._queries, self._buckets)
            case Comparison():
                return self._watch_accounts(index.compare(message, self._queries, self._rules))
            case Decision(address=Address(number=number)):
                stored = self._queries.get(number)
                if stored and message.tenant in (None, stored.query.tenant):
                    return self._decide(number, stored, message, is_new=False)
            case Decision():
                return self._results.add_decision(message)
            case OneShotResult():
                return [*self._accounts.add_check(message)]
        return []

    def _on_posting(self, posting: Posting) -> list[Output]:
        """Store a query, compare it with its bucket, and file it under its keys and its id.

        The keys are filed from here, so that no referral can arrive before its query has.
        """
        query, number = posting.query, number_of(posting.key, posting.query)
        bucket = b"" if posting.kind is KeyKind.QUERY else posting.key
        stored = self._queries.get(number)
        is_new = stored is None
        outputs: list[Output] = [] if is_new else [Redelivered()]
        if stored is None:
            self._queries.put(number, stored := StoredQuery(bucket, query, posting.views))
        if posting.views and bucket:
            outputs += self._watch_accounts(self._buckets.add(posting, number, is_new=is_new))
        # Reports follow the matches, which tell the campaign stage whether the query is a copy.
        outputs += self._decide(number, stored, query, is_new=is_new)
        address = self._queries.address(number)
        for anchored in posting.anchored_keys:
            spot, signature = anchored.spot, posting.views[anchored.spot.view][0]
            excerpt = signature[spot.start * FRAME_BYTES : spot.stop * FRAME_BYTES]
            outputs.append(KeyPosting(anchored.key, address, query.time_ms, spot, excerpt))
        if posting.id_key:
            outputs.append(IdPosting(posting.id_key, address, query.tenant))
        return outputs

    def _decide(
        self, number: int, stored: StoredQuery, event: Decided, *, is_new: bool
    ) -> list[Output]:
        """Merge a decision into a query, whether it came inline, late, or with the query again."""
        query, has_changed = self._queries.decide(number, stored.query, event)
        if not (is_new or has_changed):
            return []
        entry = entry_of(number, query, is_checked=bool(stored.views))
        must_report = has_changed and self._queries.state(number).is_reported
        outputs: list[Output] = [*self._accounts.count_in_tenant(entry, query)] if is_new else []
        return [*outputs, *self._accounts.update(entry, query, must_report=must_report)]

    def _watch_accounts(self, outputs: list[Output]) -> list[Output]:
        """Watch an account at which copies have matched. Only `default` has its queries here."""
        copies = [out for out in outputs if isinstance(out, Match) and out.is_copy_at_one_account]
        if copies and self._rules.profile == "default":
            self._accounts.watch(copies[0].new)
        return outputs
