"""The records that have been fetched and not yet finished, in place of Faust's acknowledgements.

Faust drops queued events, acknowledges ones that it skips or that raise, and its commits stick at
gaps. So an event only tells an agent to look here, and no record can be passed over.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from aiokafka import ConsumerRecord
from faust.types import TP

from dejavox_streams import metrics
from dejavox_streams.exits import exit_or_restart

# What a record costs in memory, beyond its value.
_RECORD_OVERHEAD_BYTES = 500


@dataclass(frozen=True, eq=False)
class Batch:
    """What one fetch returned for one partition."""

    tp: TP
    records: list[ConsumerRecord]
    next_offset: int
    """May be past the last record: transaction markers and aborted records take up offsets."""

    @cached_property
    def size(self) -> int:
        return sum(len(record.value or b"") + _RECORD_OVERHEAD_BYTES for record in self.records)


class Inputs:
    """All of a worker's input topics."""

    def __init__(self, enough_records: int | None = None) -> None:
        """With `enough_records`, an agent takes no more batches once it has that many records."""
        self.enough_records = enough_records
        self.topics: dict[str, Waiting] = {}
        self.finished: dict[TP, int] = {}
        """For each partition, the offset after the last finished record."""
        self.is_open = False
        """False from the start of a rebalance until state is recovered."""
        self.on_finished: list[Callable[[], object]] = []
        self._closed_for_good = False

    @property
    def is_busy(self) -> bool:
        return any(waiting.in_hand for waiting in self.topics.values())

    def open(self) -> None:
        """Hand out what is fetched from now on."""
        if not self._closed_for_good:
            self.reset()
            self.is_open = True

    def close_for_good(self) -> None:
        """The worker is stopping, so a recovery that ends later must not start the agents again."""
        self.is_open, self._closed_for_good = False, True

    async def close(self) -> None:
        """Hand out nothing more, and wait for the agents to finish what they have."""
        self.is_open = False
        while self.is_busy:
            await asyncio.sleep(0.005)

    def reset(self) -> None:
        """Forget everything. What was not committed is fetched again."""
        self.finished.clear()
        for waiting in self.topics.values():
            waiting.clear()


class Waiting:
    """One topic's batches, oldest first. This is the value of each event that its agent gets."""

    def __init__(self, inputs: Inputs, stage: str) -> None:
        self.stage, self.size, self.in_hand = stage, 0, False
        self._inputs = inputs
        self._batches: deque[Batch] = deque()

    def add(self, batch: Batch) -> None:
        self._batches.append(batch)
        self.size += batch.size

    def clear(self) -> None:
        self._batches.clear()
        self.size = 0

    @contextmanager
    def take(self) -> Iterator[list[Batch]]:
        """The batches are finished when the block ends. If it raises, the worker stops.

        Taking all that waits makes each record cheaper as the load rises.
        """
        batches, started = self._due(), time.monotonic()
        self.in_hand = True
        try:
            yield batches
        except Exception as error:  # Faust would log it, and start the agent again.
            exit_or_restart(error)
        finally:
            self.in_hand = False
        for batch in batches:
            self._inputs.finished[batch.tp] = self._batches.popleft().next_offset
            self.size -= batch.size
        if batches:
            for callback in self._inputs.on_finished:
                callback()
            self._measure(batches, time.monotonic() - started)

    def _due(self) -> list[Batch]:
        if not self._inputs.is_open:
            return []
        enough = self._inputs.enough_records
        before = itertools.accumulate((len(batch.records) for batch in self._batches), initial=0)
        return [b for b, n in zip(self._batches, before, strict=False) if not enough or n < enough]

    def _measure(self, batches: list[Batch], busy_s: float) -> None:
        metrics.BUSY.labels(self.stage).inc(busy_s)
        latency, now = metrics.LATENCY.labels(self.stage), time.time()
        for record in (record for batch in batches for record in batch.records):
            latency.observe(max(now - record.timestamp / 1000, 0))
