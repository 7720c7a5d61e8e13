"""One member of a consumer group: a Faust app, its tables, its ticks and its checkpoints."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from faust.types import TP

from dejavox.deployment import Deployment
from dejavox.detect import hashing
from dejavox.settings import Settings
from dejavox_schemas import internal
from dejavox_schemas.internal import Message
from dejavox_streams import metrics
from dejavox_streams.delivery import Batch, Interrupted, Outbox, abandon
from dejavox_streams.health import Health
from dejavox_streams.tables import PartitionedStore, RocksTable
from dejavox_streams.topics import Topics
from dejavox_streams.workarounds import App, Batches, Consumer, Producer

log = logging.getLogger("dejavox")

Handler = Callable[[list[Batch]], Awaitable[None]]

_RECORD_BYTES = 512 * 2**10
_LONGEST_TICK_S = 10


class Worker:
    def __init__(
        self,
        group: str,
        settings: Settings,
        deployment: Deployment,
        health: Health,
        batch_records: int | None = None,
    ) -> None:
        self.settings, self.deployment, self.health = settings, deployment, health
        self.topics = Topics(settings)
        self.tick_s = min(settings.rules.grace_ms / 2000, _LONGEST_TICK_S)
        self._app = App(group, settings, self._checkpoint, batch_records)
        self._stores: list[PartitionedStore] = []
        self._stages: dict[str, str] = {}
        self._timers: list[Callable[[], Awaitable[None]]] = []
        # Held from a stateful stage's first write until its outputs are in the outbox.
        self._stepping = asyncio.Lock()
        self._checkpointing = asyncio.Lock()
        self._in_hand = 0
        self._batch_records = batch_records

    def table(self, changelog: str, folder: Path) -> PartitionedStore:
        topic = self._app.topic(changelog, schema=Batches(), acks=False)
        table = RocksTable(
            self._app, folder, self.settings.rules, self.health, changelog_topic=topic
        )
        self._app.tables.add(table)
        self._stores.append(table.store)
        return table.store

    def agent(self, topic: str, *, stateful: bool = False) -> Callable[[Handler], None]:
        """Make a function the Faust agent of a topic. It gets each partition's batches in order."""

        def register(handler: Handler) -> None:
            stage = self._stages[topic] = handler.__name__
            lock = self._stepping if stateful else asyncio.Lock()

            async def consume(stream: Any) -> None:
                async for _ in stream:
                    try:
                        if batches := self._app.progress.due(topic, self._batch_records):
                            async with lock:
                                await self._handle(stage, handler, batches)
                    except Exception as error:  # Faust would skip the event and go on.
                        abandon(error)

            # With no bound on its events, a busy agent holds up no other. Its records are bounded.
            source = self._app.topic(topic, schema=Batches(), maxsize=2**20)
            self._app.agent(source, name=stage)(consume)

        return register

    def timer(self, callback: Callable[[], Awaitable[None]]) -> None:
        """Call it on every tick while this worker is consuming."""
        self._timers.append(callback)

    def owned(self, topic: str) -> list[int]:
        return [tp.partition for tp in self._consumer.assignment() if tp.topic == topic]

    def partition_of(self, tenant: str) -> int:
        """In the matches topic."""
        return hashing.number(tenant) % self.deployment.campaign_partitions

    @cached_property
    def outbox(self) -> Outbox:
        assert isinstance(self._app.producer, Producer)
        return Outbox(self._app.producer.client)

    async def route(self, topic: str, messages: Iterable[tuple[int, Message]]) -> None:
        """Send each message to its partition. Those for one partition share a record."""
        by_partition: dict[int, list[Message]] = defaultdict(list)
        for partition, message in messages:
            by_partition[partition].append(message)
        for partition, together in by_partition.items():
            for record in internal.pack(together, _RECORD_BYTES):
                await self.outbox.send(topic, record, partition=partition)

    async def run(self, stop: asyncio.Event) -> None:
        """Until `stop`. Then finish what is in hand, commit it, and leave the group."""
        self.health.progressed()
        starting = asyncio.create_task(self._app.start())
        watching = asyncio.create_task(self._watch(starting))
        watching.add_done_callback(lambda task: task.cancelled() or abandon(task.exception()))  # type: ignore[arg-type]
        await stop.wait()
        watching.cancel()
        self.health.ready = False
        await self._app.stop()
        for store in self._stores:
            store.close()

    @property
    def _consumer(self) -> Consumer:
        assert isinstance(self._app.consumer, Consumer)
        return self._app.consumer

    async def _handle(self, stage: str, handler: Handler, batches: list[Batch]) -> None:
        started = time.monotonic()
        self._in_hand += 1
        await handler(batches)
        self._in_hand -= 1
        self._consumer.finish(batches)
        self.health.progressed()
        metrics.BUSY.labels(stage).inc(time.monotonic() - started)
        latency, now = metrics.LATENCY.labels(stage), time.time()
        for record in (record for batch in batches for record in batch.records):
            latency.observe(max(now - record.timestamp / 1000, 0))

    async def _checkpoint(self) -> None:
        """Steps 1 to 3 of `delivery`, for all that has been finished so far."""
        try:
            async with self._checkpointing:
                async with self._stepping:
                    for store in self._stores:
                        for partition in store.partitions.values():
                            partition.seal()
                    sealed = [
                        (store, {n: len(p.sealed) for n, p in store.partitions.items() if p.sealed})
                        for store in self._stores
                    ]
                await self.outbox.drain()
                if any(counts for _, counts in sealed):
                    # A worker that the group has dropped must not write over its successor's rows.
                    await self._consumer.confirm_membership(self._any_internal_input())
                    await asyncio.gather(*(s.write_changelog(c, self.outbox) for s, c in sealed))
        except Exception as error:
            abandon(error)

    def _any_internal_input(self) -> TP:
        internal_topics = (self.topics.postings, self.topics.matches)
        return next(tp for tp in self._consumer.assignment() if tp.topic in internal_topics)

    async def _watch(self, starting: asyncio.Task[None]) -> None:
        """Keeps health and lag current, sends the ticks, and ends a worker that has got stuck."""
        ticked_at, quiet = 0.0, False
        while True:
            await asyncio.sleep(0.1)
            if error := self._app.crash_reason or (starting.done() and starting.exception()):
                raise error
            if self.health.ready != self._consumer.inputs_open:
                self.health.ready = self._consumer.inputs_open
                self._announce()
            # Ticks keep a worker with state moving. One with none may simply be idle.
            if self._in_hand or (self.health.ready and not any(s.partitions for s in self._stores)):
                self.health.progressed()
            if quiet != (self.health.quiet_s > 2 * _LONGEST_TICK_S):
                quiet = not quiet
                log.warning("Kafka is not answering." if quiet else "Kafka is answering again.")
            if self.health.quiet_s > 2 * self.health.STALLED_AFTER_S:
                raise Interrupted(f"Nothing has moved for {self.health.quiet_s:.0f} s")
            if self.health.ready and time.monotonic() - ticked_at >= self.tick_s:
                ticked_at = time.monotonic()
                self._measure_lag()
                for callback in self._timers:
                    await callback()

    def _announce(self) -> None:
        if not self.health.ready:
            log.info("Rebalancing.")
            return
        self.health.has_been_ready = True
        held = ", ".join(
            f"{stage} {len(self.owned(topic))}" for topic, stage in self._stages.items()
        )
        log.info("Ready. Partitions held: %s.", held)

    def _measure_lag(self) -> None:
        lag = dict.fromkeys(self._stages.values(), 0)
        for tp, offset in self._app.progress.finished.items():
            lag[self._stages[tp.topic]] += max(self._consumer.end_of(tp) - offset, 0)
        for stage, records in lag.items():
            metrics.LAG.labels(stage).set(records)
