"""The topology in one process, with no broker: each query goes all the way before the next."""

from collections import Counter
from collections.abc import Callable

from dejavox.rules import Rules
from dejavox.runtime import expiry, topology
from dejavox.runtime.allowlist import AllowList
from dejavox.runtime.partition import Clock, Partition
from dejavox.runtime.topology import Stream
from dejavox.runtime.unsent_alerts import UnsentAlerts
from dejavox.stages.outputs import Joined, Output, Redelivered, Spared, Withdrawn
from dejavox.state.memory import MemoryStore
from dejavox.state.table import Table
from dejavox_schemas.finding import Finding
from dejavox_schemas.internal import Dismiss, Fingerprint, Message, Tick
from dejavox_schemas.public import Verdict

_TICK_MS = 1_000


class Embedded:
    """Use it from one thread at a time. Its alerts wait in `unsent` until they are delivered."""

    def __init__(
        self, rules: Rules, clock: Clock, table: Table | None = None, allow: str | None = None
    ) -> None:
        """With no table, history is kept in memory."""
        self._rules, self._clock, self._is_durable = rules, clock, table is not None
        self._allow_list = AllowList(allow)
        # Both stages share one partition, so that all of a query's writes are committed as one.
        table = table or Table(MemoryStore(), rules.keep_ms)
        self._partition = Partition(table, rules, clock, self._allow_list)
        self._ticked_ms = 0
        self._is_behind = True
        self.unsent = UnsentAlerts(table)
        self.spared: Counter[str] = Counter()
        """How many queries each entry of the allow-list has spared."""
        self.withdrawn: set[str] = set()
        """The uids of findings that turned out to be retries."""
        self.joined_results = 0
        """How many late results have met their queries."""

    def check(self, fingerprint: Fingerprint) -> Verdict:
        """The verdict on one query, as known at this moment."""
        ended = self.add(fingerprint)
        flagged = self.verdict_for(fingerprint)
        if fingerprint.outcome == "scored" and Redelivered() in ended:
            campaign = flagged.campaign if flagged else None
            return Verdict(fingerprint.id, "duplicate", campaign, "this query was seen before")
        return flagged or unflagged_verdict(fingerprint)

    def add(self, fingerprint: Fingerprint) -> list[Output]:
        """Take a query or a late result. Returns the outputs that no stage reads."""
        self.tick()
        return self._run(
            topology.after_fingerprint(fingerprint) + topology.after_one_shot(fingerprint.one_shot)
        )

    def verdict_for(self, fingerprint: Fingerprint) -> Verdict | None:
        """The verdict on an earlier query as things stand, or None if it is in no finding."""
        query = fingerprint.query
        return self._partition.campaigns.verdict_for(query) if query else None

    def findings(self) -> list[tuple[Finding, set[str]]]:
        """Each open finding as it stands, and the accounts that it has met within the window."""
        return self._partition.campaigns.findings.as_they_stand(self._clock())

    def dismiss(self, dismissal: Dismiss) -> bool:
        """Returns whether there was such an open finding."""
        return bool(self._run([dismissal]))

    def tick(self) -> None:
        """Close findings and expire rows: once a second, or at every call while work is left."""
        now_ms = self._clock()
        if not self._is_behind and abs(now_ms - self._ticked_ms) < _TICK_MS:
            return
        self._allow_list.refresh()
        outputs = self._partition.process(Stream.MATCHES, [Tick()], now_ms)
        wants_another_tick = Tick() in self._run(outputs)
        self._ticked_ms, self._is_behind = now_ms, self.expire_slice() or wants_another_tick

    def expire_slice(self) -> bool:
        """Delete some expired rows, and say whether to call again. This makes no alert."""
        return expiry.expire_slice(self._partition.table.store, self._rules, self._clock()).has_more

    def catch_up(self) -> None:
        """Do all the work that is due, however long it takes."""
        self.tick()
        while self._is_behind:
            self.tick()

    def finish(self) -> None:
        """No more queries will come. With no state to go on from, every finding closes."""
        self._is_behind = True
        self.catch_up()
        self._run(self._partition.campaigns.findings.open_held(self._clock()))
        if not self._is_durable:
            self.close_findings()

    def close_findings(self, because: str = "") -> None:
        self._run(self._partition.close_findings(because))

    def deliver(self, publish: Callable[[Finding], object]) -> None:
        """Give the unsent alerts to `publish`, in order. One that it raises on stays unsent."""
        while alert := self.unsent.oldest():
            publish(alert)
            self.unsent.remove_oldest()

    def _run(self, outputs: list[Output]) -> list[Output]:
        """Pass outputs from stage to stage, and commit. Returns those that no stage reads."""
        now_ms, ended = self._clock(), list[Output]()
        while outputs:
            messages: dict[Stream, list[Message]] = {}
            for output in outputs:
                if stream := topology.STREAM_OF.get(type(output)):
                    messages.setdefault(stream, []).append(output)  # type: ignore[arg-type]
                else:
                    ended.append(output)
            outputs = []
            for stream, together in messages.items():
                outputs += self._partition.process(stream, together, now_ms)
        for output in ended:
            match output:
                case Finding():
                    self.unsent.add(output)
                case Spared():
                    self.spared[output.entry] += 1
                case Withdrawn():
                    self.withdrawn.add(output.uid)
                case Joined():
                    self.joined_results += 1
        self._partition.table.advance_to(now_ms)
        self._partition.table.commit_all()
        return ended


def unflagged_verdict(fingerprint: Fingerprint) -> Verdict:
    """On a query that has been all the way, and is in no finding."""
    if fingerprint.outcome in ("rejected", "unscorable"):
        return Verdict(fingerprint.id, fingerprint.outcome, reason=fingerprint.reason)
    why_unchecked = fingerprint.one_shot.why_unchecked if fingerprint.one_shot else None
    return Verdict(fingerprint.id, "clear", reason=why_unchecked)
