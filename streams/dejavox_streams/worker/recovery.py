"""Brings a worker's partitions up to date after a rebalance, while detection goes on.

A partition that is only a little behind its changelog is restored at once. For one that is far
behind, as on an empty disk, there are four steps:

    1. Preview   A scratch database gets the changelog's last records, and the agent starts on
                 that. Its outputs are sent, but nothing is committed. So attacks that are under
                 way, or begin now, are caught at once.
    2. Restore   The whole changelog is read into the partition's own database.
    3. Replay    What the preview was given is read again, and now meets the whole history. The
                 stages are idempotent, so only the matches that the preview missed are news.
    4. Switch    When the replay has caught up with the agent, the preview is deleted.

Campaigns have no preview, because a finding must not be opened twice. They are restored first.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from faust.types import TP

from dejavox.runtime.changelog import Stored
from dejavox.runtime.partition import Partition
from dejavox.runtime.topology import Place, Stream
from dejavox_streams.monitoring import metrics
from dejavox_streams.topics import Topics
from dejavox_streams.worker.inputs import Inputs, PartitionQueue
from dejavox_streams.worker.stores import PartitionStore, TableStores

log = logging.getLogger("dejavox")

# A checkpoint writes one record a second or so, and 32 are restored in a fraction of a second.
_PREVIEW_RECORDS = 32

Process = Callable[[Stream, Iterable[tuple[Partition, ConsumerRecord]]], Awaitable[None]]


class _Overtaken(Exception):
    """Another rebalance has begun, or the worker is stopping."""


class Recovery:
    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        topics: Topics,
        inputs: Inputs,
        process: Process,
        on_progress: Callable[[], object],
    ) -> None:
        """Set up recovery with a consumer that belongs to no group.

        `process` must handle records as an agent would.
        """
        self._consumer, self._topics, self._inputs = consumer, topics, inputs
        self._process, self._on_progress = process, on_progress
        self._starts: dict[TopicPartition, int] = {}
        self._ends: dict[TopicPartition, int] = {}

    async def run(self, tables: list[TableStores[Any]]) -> None:
        """Recover every assigned partition, stopping early if the inputs close.

        The caller has put the stateful queues on hold. This is never cancelled, because a replay
        that stopped between a stage and its send would lose those outputs.
        """
        try:
            await self._recover(tables)
        except _Overtaken:
            pass
        finally:
            self._consumer.unsubscribe()

    async def _recover(self, tables: list[TableStores[Any]]) -> None:
        queues, places = self._inputs.queues(), []
        for each in sorted(tables, key=lambda each: each.stream is not Stream.MATCHES):
            topic = self._topics.of(each.stream)
            each.hold([tp.partition for tp in queues if tp.topic == topic])
            places += [(each, Place(each.stream, number)) for number in sorted(each.held)]
        if not places:
            return
        changelogs = [self._changelog(place) for _, place in places]
        self._consumer.assign([*changelogs, *(self._input(place) for _, place in places)])
        self._consumer.pause(*self._consumer.assignment())
        self._starts, self._ends = await asyncio.gather(
            self._consumer.beginning_offsets(changelogs), self._consumer.end_offsets(changelogs)
        )
        previewed = []
        for each, place in places:
            queue = queues[TP(*self._input(place))]
            if await self._restore_or_preview(each, place):
                previewed.append((each, place, queue, queue.next_offset))
                queue.is_previewed = True
            queue.is_held = False
        if previewed:
            log.info("Recovering %d partitions, and detecting meanwhile.", len(previewed))
            for each, place, queue, committed in previewed:
                await self._take_over(each, place, queue, committed)
            log.info("Every partition is recovered.")

    async def _restore_or_preview(self, tables: TableStores[Any], place: Place) -> bool:
        """Restore a partition, or only a preview of it if it is far behind its changelog.

        Returns whether the agent is to start on a preview.
        """
        changelog, number = self._changelog(place), place.partition
        end = self._ends[changelog]
        if tables.held[number].changelog.next_offset > end:
            log.warning("%s has lost records, so its partition %d is rebuilt.", *changelog)
            tables.start_again(number)
        held = tables.held[number]
        behind = end - max(held.changelog.next_offset, self._starts[changelog])
        if is_previewed := place.stream is Stream.POSTINGS and behind > _PREVIEW_RECORDS:
            held = tables.new_preview(number)
            held.changelog.restored_to(end - _PREVIEW_RECORDS)
        await self._restore(held)
        tables.partitions[number] = tables.partition_of(held)
        return is_previewed

    async def _restore(self, held: PartitionStore) -> None:
        changelog = self._changelog(held.place)
        end = self._ends[changelog]
        async for record in self._read(changelog, held.changelog.next_offset, end):
            stored = Stored(record.offset, record.value or b"", record.timestamp)
            if cause := held.changelog.restore(stored):
                metrics.count_untrusted(cause, record)
        held.changelog.restored_to(end)

    async def _take_over(
        self, tables: TableStores[Any], place: Place, queue: PartitionQueue, committed: int
    ) -> None:
        held, tp = tables.held[place.partition], self._input(place)
        await self._restore(held)
        partition, replayed = tables.partition_of(held), committed
        while replayed < (goal := queue.next_offset):
            async for record in self._read(tp, replayed, goal):
                await self._process(place.stream, [(partition, record)])
                self._inputs.finished[TP(*tp)] = record.offset + 1
            replayed = goal
        # Nothing is awaited from the comparison above to here, so no record falls between the two.
        tables.partitions[place.partition], queue.is_previewed = partition, False
        tables.end_preview(place.partition)

    async def _read(
        self, tp: TopicPartition, start: int, end: int
    ) -> AsyncIterator[ConsumerRecord]:
        """Yield the records from offset `start` up to `end`, letting the agents run in between."""
        if max(start, self._starts.get(tp, 0)) >= end:
            return
        self._consumer.seek(tp, start)
        self._consumer.resume(tp)
        while self._inputs.is_open and await self._consumer.position(tp) < end:
            for record in (await self._consumer.getmany(tp, timeout_ms=200)).get(tp, []):
                if record.offset < end and self._inputs.is_open:
                    yield record
                    self._on_progress()
                    await asyncio.sleep(0)
        self._consumer.pause(tp)
        if not self._inputs.is_open:
            raise _Overtaken

    def _input(self, place: Place) -> TopicPartition:
        return TopicPartition(self._topics.of(place.stream), place.partition)

    def _changelog(self, place: Place) -> TopicPartition:
        return TopicPartition(self._topics.changelog_of(place.stream), place.partition)
