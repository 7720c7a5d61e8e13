"""One member of a consumer group: a Faust app, and what its agents read, keep and send through."""

import asyncio
import time
from collections import ChainMap
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, NoReturn

from faust.types import TP, TopicT

from dejavox.alerts import Formatter
from dejavox.runtime.partition import Partition
from dejavox.runtime.topology import Outgoing, Place, Stream, Topology, tick_record
from dejavox.settings import Settings
from dejavox.stages.outputs import Output
from dejavox_schemas.internal import Tick
from dejavox_streams import connection, metrics
from dejavox_streams.checkpoint import Checkpoint, Record
from dejavox_streams.exits import exit_or_restart
from dejavox_streams.faust_patches.correctness import App, Consumer
from dejavox_streams.health import Health
from dejavox_streams.inputs import Inputs, Waiting
from dejavox_streams.outbox import Outbox
from dejavox_streams.tables import PartitionedStore, RocksTable
from dejavox_streams.topics import Topics
from dejavox_streams.watchdog import Watchdog

_CHECKPOINT_EVERY_S = _EXPIRE_EVERY_S = 1
_LONGEST_TICK_S = 10


class Worker:
    def __init__(
        self,
        group: str,
        settings: Settings,
        topology: Topology,
        formatter: Formatter,
        health: Health,
        batch_records: int | None = None,
    ) -> None:
        self.settings, self.topology, self.topics = settings, topology, Topics(settings)
        self._formatter, self._health = formatter, health
        self._inputs = Inputs(batch_records)
        self.app = App(group, settings, self._inputs, before_revoking=self._finish_and_commit)
        assert isinstance(self.app.consumer, Consumer)
        self._consumer = self.app.consumer
        self._producer = connection.new_producer(settings)
        self._outbox = Outbox(self._producer)
        self._stores: list[PartitionedStore] = []
        self._partitions: ChainMap[TP, Partition] = ChainMap()
        self._checkpoint = Checkpoint(
            self._inputs.finished, self._partitions, self._outbox, self._consumer
        )
        self._watchdog = Watchdog(health, self._inputs, self._consumer)
        self._tick_callbacks: list[Callable[[], Awaitable[None]]] = []

    def input(self, topic: str, stage: str) -> TopicT:
        """A Faust topic for an agent to read. Each event's value is a `Waiting`."""
        self._inputs.topics[topic] = Waiting(self._inputs, stage)
        return self._faust_topic(topic)

    def table(self, changelog: str, folder: Path) -> PartitionedStore:
        topic = self._faust_topic(changelog)
        table = RocksTable(self.app, folder, self.topology, self._health, changelog_topic=topic)
        self.app.tables.add(table)
        self._stores.append(table.store)
        self._partitions.maps.append(table.store.partitions)
        return table.store

    def on_tick(self, callback: Callable[[], Awaitable[None]]) -> None:
        """Call it every few seconds, while this worker is consuming."""
        self._tick_callbacks.append(callback)

    async def send(self, outputs: list[Output]) -> None:
        """Send a stage's outputs where the topology says.

        A stateful agent must call this with no await since its stage ran, or a checkpoint could
        save the stage's writes without waiting for their outputs.
        """
        metrics.count(outputs)
        await self._send_records(self.topology.serialise(outputs, self._formatter))

    async def send_ticks(
        self, stream: Stream, partitions: Iterable[int] | None = None, tick: Tick | None = None
    ) -> None:
        """By default, to each of this worker's own partitions of the stream."""
        if partitions is None:
            topic = self.topics.of(stream)
            partitions = [tp.partition for tp in self._consumer.assignment() if tp.topic == topic]
        await self._send_records(tick_record(Place(stream, n), tick) for n in partitions)

    async def run(self, stop: asyncio.Event) -> None:
        """Until `stop`. Then finish what is in hand, commit it, and leave the group."""
        self._health.progressed()
        expiring = _background(self._keep_expiring())
        await self._producer.start()
        starting = asyncio.create_task(self.app.start())
        watching = _background(self._keep_watching(starting))
        ticking = _background(self._keep_ticking())
        checkpointing = _background(self._keep_checkpointing(stop))
        await stop.wait()
        watching.cancel()
        self._health.ready = False
        self._inputs.close_for_good()
        await checkpointing
        await self._finish_and_commit()
        ticking.cancel()
        await self.app.stop()
        await self._producer.stop()
        expiring.cancel()
        for store in self._stores:
            store.close()

    def _faust_topic(self, name: str) -> TopicT:
        """Faust neither decodes nor acknowledges its events, whose values are already objects."""
        return self.app.topic(name, value_serializer="raw", acks=False)

    async def _send_records(self, records: Iterable[Outgoing]) -> None:
        await self._outbox.send(
            [Record(self.topics.of(r.stream), r.value, r.partition, r.key) for r in records]
        )

    async def _finish_and_commit(self) -> None:
        try:
            await self._inputs.close()
            await self._checkpoint.run()
        except Exception as error:  # In a rebalance, aiokafka would log it and go on.
            exit_or_restart(error)

    async def _keep_checkpointing(self, stop: asyncio.Event) -> None:
        """It is never cancelled, because a checkpoint that is cut short cannot be run again."""
        while True:
            try:
                await asyncio.wait_for(stop.wait(), _CHECKPOINT_EVERY_S)
                return
            except TimeoutError:
                pass
            await self._checkpoint.run()

    async def _keep_expiring(self) -> NoReturn:
        """Slice after slice until nothing is left, with the agents running in between."""
        while True:
            behind = [partition.expire_slice() for partition in self._partitions.values()]
            await asyncio.sleep(0.001 if any(behind) else _EXPIRE_EVERY_S)

    async def _keep_ticking(self) -> NoReturn:
        every_s, ticked_at = min(self.topology.rules.grace_ms / 2000, _LONGEST_TICK_S), 0.0
        while True:
            await asyncio.sleep(0.1)
            if self._health.ready and time.monotonic() - ticked_at >= every_s:
                ticked_at = time.monotonic()
                self._watchdog.measure_lag()
                for callback in self._tick_callbacks:
                    await callback()

    async def _keep_watching(self, starting: asyncio.Task[None]) -> NoReturn:
        while True:
            await asyncio.sleep(0.1)
            if error := self.app.crash_reason or (starting.done() and starting.exception()):
                raise error
            self._watchdog.check(has_state=bool(self._partitions))


def _background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task whose failure ends the worker."""

    def on_done(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            exit_or_restart(error)

    task = asyncio.create_task(work)
    task.add_done_callback(on_done)
    return task
