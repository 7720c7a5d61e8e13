"""The cluster and campaign stages in one process, with no broker between them."""

from collections import Counter
from collections.abc import Callable

import msgspec

from dejavox.allowlist import AllowList
from dejavox.detect.campaign import Campaigns
from dejavox.detect.cluster import cluster
from dejavox.detect.rules import Rules
from dejavox.state.memory import MemoryStore
from dejavox.state.rocks import RocksStore
from dejavox.state.table import Table
from dejavox_schemas.finding import Finding
from dejavox_schemas.internal import Fingerprint
from dejavox_schemas.public import Verdict

_TICK_MS = 1_000
# Far more than a query writes, so sweeping outruns writing.
_SWEPT_PER_QUERY = 64


class Embedded:
    """`publish` gets each finding before the state that says so is committed."""

    def __init__(
        self,
        rules: Rules,
        publish: Callable[[Finding], None],
        store: RocksStore | None = None,
        allow: str | None = None,
    ) -> None:
        self._rules, self._publish, self._rocks = rules, publish, store
        # Both stages share one table, so that a query's writes are committed as one.
        self._table = Table(store or MemoryStore(), rules.keep_ms)
        self._allow_list = AllowList(allow)
        self._unpublished: list[Finding] = []
        self._ticked_ms = self._queries_since_tick = 0
        self.allowed: Counter[str] = Counter()
        """How many queries each entry of the allow-list has spared."""

    def check(self, fingerprint: Fingerprint, now_ms: int) -> Verdict:
        """The verdict on one query, as known at this moment."""
        self.tick(now_ms)
        self._queries_since_tick += 1
        results = [cluster(posting, self._table, self._rules) for posting in fingerprint.postings]
        matches = dict.fromkeys(match for result in results for match in result.matches)
        own = {match.new.take: match.new for match in matches}.values()
        stage, inspection = self._campaigns(), fingerprint.inspection
        redelivered = any(result.redelivered for result in results) or any(map(stage.standing, own))
        for match in matches:
            stage.join(match)
        joined = len(stage.out.flagged)
        if inspection and not inspection.why_unchecked:
            stage.inspect(inspection)
        self._commit(stage)

        if redelivered and fingerprint.outcome == "scored":
            return Verdict(fingerprint.id, "duplicate", reason="this query was seen before")
        for verdict in (*map(stage.standing, own), *stage.out.flagged[joined:]):
            if verdict and verdict.campaign:
                return verdict
        if fingerprint.outcome in ("rejected", "unscorable"):
            return Verdict(fingerprint.id, fingerprint.outcome, reason=fingerprint.reason)
        unchecked = inspection.why_unchecked if inspection else None
        return Verdict(fingerprint.id, "clear", reason=unchecked)

    def is_flagged(self, fingerprint: Fingerprint) -> bool:
        """As known now: a campaign's first members are flagged only once it opens."""
        verdicts = (
            self._campaigns().standing(msgspec.structs.replace(posting.sighting, take=take))
            for posting in fingerprint.postings[:1]
            for take in (posting.sighting.take, posting.sighting.member)
        )
        return any(verdict and verdict.campaign for verdict in verdicts)

    def tick(self, now_ms: int) -> None:
        """Close silent findings and remove expired rows."""
        self._table.now_ms = now_ms
        if abs(now_ms - self._ticked_ms) < _TICK_MS:
            return
        self._allow_list.refresh()
        self._close()
        # A run that opens old state may be a short one, so its first sweep leaves nothing behind.
        limit = 10_000 + _SWEPT_PER_QUERY * self._queries_since_tick
        while self._table.store.sweep(now_ms, limit) == limit and not self._ticked_ms:
            pass
        if self._rocks:
            self._rocks.purge(now_ms, self._rules.purge_ms)
        self._ticked_ms, self._queries_since_tick = now_ms, 0

    def finish(self, now_ms: int) -> None:
        """With no state to continue from, every open finding closes."""
        self.tick(now_ms)
        self._close(everything=self._rocks is None)

    def _campaigns(self) -> Campaigns:
        return Campaigns(self._table, self._rules, self._allow_list.entries)

    def _close(self, *, everything: bool = False) -> None:
        stage = self._campaigns()
        stage.close(everything=everything)
        self._commit(stage)

    def _commit(self, stage: Campaigns) -> None:
        """If `publish` raises, the finding and the writes wait for the next call."""
        self.allowed.update(stage.out.allowed)
        self._unpublished += stage.out.findings
        while self._unpublished:
            self._publish(self._unpublished[0])
            del self._unpublished[0]
        if self._table.seal():
            self._table.commit()
