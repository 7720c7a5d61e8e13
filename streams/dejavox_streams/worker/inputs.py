"""Queues the records that are fetched and not yet finished, in place of Faust's acknowledgements.

Faust drops queued events, acknowledges ones that it skips or that raise, and its commits stick at
gaps. So an event only tells an agent to look here, and no record can be passed over.

An agent works in short slices, and each slice begins with the partition that has had the least
time. So costly records delay only their own partition, and checkpoints run between slices.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiokafka import ConsumerRecord
from faust.types import TP

from dejavox_streams.monitoring import metrics

# What a record costs in memory, beyond its value.
_RECORD_OVERHEAD_BYTES = 500
# A slice's records go to the decoding process whole, even if it has time for only the first.
_SLICE_BYTES = 4 * 2**20
_SLICE_S = 0.02
# A partition that has had this much more time than another does not share its slice.
_AHEAD_S = 0.25


@dataclass(frozen=True, eq=False)
class FetchedBatch:
    """What one fetch returned for one partition."""

    tp: TP
    records: list[ConsumerRecord]
    next_offset: int
    """The offset at which the next fetch begins.

    It may be well past the last record: transaction markers and aborted records take up offsets.
    """

    @property
    def size(self) -> int:
        return sum(map(_size, self.records))


@dataclass
class PartitionQueue:
    """One partition's records, oldest first."""

    end_offset: int
    """Where the next fetch will begin."""
    records: deque[ConsumerRecord] = field(default_factory=deque)
    size: int = 0
    used_s: float = 0
    """The partition's processing time, minus that of the waiting partition that has had least."""
    is_held: bool = False
    """Whether the partition's records must wait, because its state is not ready."""
    is_previewed: bool = False
    """Whether records are being processed against incomplete state.

    Their offsets are not committed, and they will be read again.
    """

    @property
    def next_offset(self) -> int:
        """The offset of the first record that has not been finished."""
        offset: int = self.records[0].offset if self.records else self.end_offset
        return offset


@dataclass
class Slice:
    """A batch of records that an agent may work on. The agent may stop after the first few."""

    records: list[ConsumerRecord]
    done: int = 0
    has_failed: bool = False
    """Whether the stage gave up on these records, which does not count as progress."""

    def until_time_is_up(self) -> Iterator[ConsumerRecord]:
        """Yield records until the slice's time is up. A record counts as done once yielded."""
        deadline = time.monotonic() + _SLICE_S
        for record in self.records:
            self.done += 1
            yield record
            if time.monotonic() > deadline:
                return


class Inputs:
    """All of a worker's input topics."""

    def __init__(self) -> None:
        self.topics: dict[str, InputQueue] = {}
        self.finished: dict[TP, int] = {}
        """For each partition, the offset that may be committed."""
        self.is_open = False
        """Whether records are handed out. False from the start of a rebalance until the seek."""
        self.on_open: list[Callable[[], object]] = []
        self.on_finished: list[Callable[[], object]] = []
        self._closed_for_good = False

    def queues(self) -> dict[TP, PartitionQueue]:
        return {tp: q for waiting in self.topics.values() for tp, q in waiting.queues.items()}

    def open(self, starts: Mapping[TP, int]) -> None:
        """Start handing out records, given the offset at which each partition's fetches begin."""
        if not (self._closed_for_good or self.is_open):
            self.reset()
            for tp, offset in starts.items():
                self.topics[tp.topic].queues[tp] = PartitionQueue(offset)
            self.is_open = True
            for callback in self.on_open:
                callback()

    def close_for_good(self) -> None:
        """Close the inputs at shutdown, so that no later rebalance can start the agents."""
        self.is_open, self._closed_for_good = False, True

    async def close(self) -> None:
        """Stop handing out records, and wait for the agents to finish their current slices."""
        self.is_open = False
        while any(waiting.in_hand for waiting in self.topics.values()):
            await asyncio.sleep(0.005)

    def reset(self) -> None:
        """Discard all queued records and finished offsets. Uncommitted ones are fetched again."""
        self.finished.clear()
        for waiting in self.topics.values():
            waiting.queues = {}


class InputQueue:
    """One topic's queues. This is the value of each event that its agent gets."""

    def __init__(self, inputs: Inputs, stage: str) -> None:
        self.stage, self.queues = stage, dict[TP, PartitionQueue]()
        self.in_hand = self.agent_is_awake = False
        self._inputs = inputs
        self._stuck_since: float | None = None

    @property
    def stalled_s(self) -> float:
        """The seconds for which the stage has had work and has finished none of it."""
        return 0 if self._stuck_since is None else time.monotonic() - self._stuck_since

    def add(self, batch: FetchedBatch) -> None:
        if queue := self.queues.get(batch.tp):
            queue.records += batch.records
            queue.size += batch.size
            queue.end_offset = batch.next_offset
            self._note_position(batch.tp, queue)

    async def has_work(self) -> bool:
        """Yield to other tasks, and return whether any record is ready to be processed.

        If the only records left are in held partitions, this waits for them.
        """
        self.agent_is_awake = True
        await asyncio.sleep(0)
        while self._inputs.is_open and any(queue.records for queue in self.queues.values()):
            if self._ready():
                return True
            await asyncio.sleep(0.005)
        self.agent_is_awake, self._stuck_since = False, None
        return False

    @contextmanager
    def take(self, most_records: int) -> Iterator[Slice]:
        """Hand out the next slice. The records marked as done are finished when the block ends."""
        work, started = Slice(self._next_records(most_records)), time.monotonic()
        self.in_hand, self._stuck_since = True, self._stuck_since or started
        try:
            yield work
        finally:
            self.in_hand = False
        self._finish(work.records[: work.done], time.monotonic() - started)
        if work.done and not work.has_failed:
            self._stuck_since = None
        for callback in self._inputs.on_finished:
            callback()

    def _ready(self) -> list[PartitionQueue]:
        return [queue for queue in self.queues.values() if queue.records and not queue.is_held]

    def _next_records(self, most: int) -> list[ConsumerRecord]:
        ready = sorted(self._ready(), key=lambda queue: queue.used_s)
        if ready and (least_s := ready[0].used_s):
            for queue in self.queues.values():
                queue.used_s = max(queue.used_s - least_s, 0)
        records, size = list[ConsumerRecord](), 0
        due = (queue.records for queue in ready if queue.used_s < _AHEAD_S)
        for record in itertools.chain.from_iterable(due):
            if len(records) == most or size > _SLICE_BYTES:
                break
            records.append(record)
            size += _size(record)
        return records

    def _finish(self, records: list[ConsumerRecord], busy_s: float) -> None:
        """Dequeue finished records, and charge the slice's time to their partitions.

        A slice ends after the record that overruns its time, so that record is charged the excess.
        """
        metrics.BUSY.labels(self.stage).inc(busy_s)
        latency, now = metrics.LATENCY.labels(self.stage), time.time()
        shared_s = min(busy_s, len(records) * _SLICE_S)
        for record in records:
            queue = self.queues[tp := TP(record.topic, record.partition)]
            queue.size -= _size(queue.records.popleft())
            queue.used_s += shared_s / len(records) + (busy_s - shared_s) * (record is records[-1])
            self._note_position(tp, queue)
            latency.observe(max(now - record.timestamp / 1000, 0))

    def _note_position(self, tp: TP, queue: PartitionQueue) -> None:
        if not (queue.is_held or queue.is_previewed):
            self._inputs.finished[tp] = queue.next_offset


async def slices(events: AsyncIterable[InputQueue], records: int) -> AsyncGenerator[Slice, None]:
    """Turn an agent's Faust events into slices of up to that many records."""
    async for queue in events:
        while await queue.has_work():
            with queue.take(records) as work:
                yield work


def _size(record: ConsumerRecord) -> int:
    return len(record.value or b"") + _RECORD_OVERHEAD_BYTES
