"""At-least-once delivery. An input's offset is committed only after these steps, in this order:

1. The broker has acknowledged everything that the input led to. If the process ends before this,
   the input is read again, and state is as it was.
2. The changelog has the input's writes. If it ends before this, outputs are sent a second time,
   with the same ids.
3. RocksDB has those writes. If it ends before this, recovery reads them from the changelog.

If it ends before the commit, the input meets state that already holds it, which changes nothing.
Any failure therefore has one cure: end the process before anything else is committed.
"""

import asyncio
import logging
import multiprocessing
import os
import sys
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from aiokafka import AIOKafkaProducer, ConsumerRecord
from aiokafka.errors import CommitFailedError, KafkaTimeoutError
from faust.types import TP

from dejavox.errors import DejavoxError
from dejavox_streams import metrics
from dejavox_streams.connection import explain

log = logging.getLogger("dejavox")

_RECORD_OVERHEAD = 500


class Interrupted(Exception):
    """The worker lost its place through no fault of its settings or its input."""


def abandon(error: BaseException) -> NoReturn:
    """End the process now. If the cause may pass, the same command starts again in its place."""
    passing = isinstance(error, Interrupted | CommitFailedError | KafkaTimeoutError | TimeoutError)
    passing = passing or getattr(error, "retriable", False)
    expected = passing or isinstance(error, DejavoxError) or "kafka" in type(error).__module__
    action = "Starting again from the last commit" if passing else "Stopping, with nothing lost"
    log.error("%s. %s", action, explain(error), exc_info=None if expected else error)
    _end_children()
    if passing:
        os.environ[metrics.CARRIED] = metrics.carry_over()
        os.execv(sys.executable, sys.orig_argv)
    os._exit(2)


def leave_within(seconds: float) -> None:
    """Exit cleanly by then, even if a broker that is away keeps the last commit waiting."""

    def leave() -> None:
        log.info("Stopped. Work that was not committed will be done again.")
        _end_children()
        os._exit(0)

    timer = threading.Timer(seconds, leave)
    timer.daemon = True
    timer.start()


def _end_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()
        child.join()


@dataclass(frozen=True, eq=False)
class Batch:
    """What one fetch returned for one partition."""

    tp: TP
    records: list[ConsumerRecord]
    next_offset: int
    """May be past the last record: transaction markers and aborted records take up offsets."""

    @cached_property
    def size(self) -> int:
        return sum(len(record.value or b"") + _RECORD_OVERHEAD for record in self.records)


class Progress:
    """Which fetched records are unfinished, in place of Faust's acknowledgements.

    Faust drops queued events, acknowledges ones that it skips or that raise, and its commits stick
    at gaps. So an event only tells an agent to look here, and no batch can be passed over.
    """

    def __init__(self) -> None:
        self._waiting: defaultdict[str, deque[Batch]] = defaultdict(deque)
        self.waiting_bytes: Counter[str] = Counter()
        self.finished: dict[TP, int] = {}

    def fetched(self, batch: Batch) -> None:
        self._waiting[batch.tp.topic].append(batch)
        self.waiting_bytes[batch.tp.topic] += batch.size

    def due(self, topic: str, enough_records: int | None) -> list[Batch]:
        """Oldest first. Taking all that waits makes each record cheaper as the load rises."""
        batches, count = [], 0
        for batch in self._waiting[topic]:
            if enough_records and count >= enough_records:
                break
            batches.append(batch)
            count += len(batch.records)
        return batches

    def finish(self, batches: list[Batch]) -> None:
        """Those from before a `reset` are ignored: they will be fetched again."""
        for batch in batches:
            waiting = self._waiting[batch.tp.topic]
            if waiting and waiting[0] is batch:
                self.finished[batch.tp] = waiting.popleft().next_offset
                self.waiting_bytes[batch.tp.topic] -= batch.size

    def reset(self) -> None:
        self._waiting.clear()
        self.waiting_bytes.clear()
        self.finished.clear()


class Outbox:
    """Sends that are watched until the broker acknowledges them. Faust ignores their errors."""

    def __init__(self, producer: AIOKafkaProducer) -> None:
        self._producer = producer
        self._open: set[asyncio.Future[object]] = set()

    async def send(
        self, topic: str, value: bytes, *, key: bytes | None = None, partition: int | None = None
    ) -> asyncio.Future[object]:
        try:
            sent: asyncio.Future[object] = await self._producer.send(topic, value, key, partition)
        except Exception as error:
            _failed(topic, error)
        self._open.add(sent)
        sent.add_done_callback(lambda _: self._settle(topic, sent))
        return sent

    async def drain(self) -> None:
        """Wait for every send that is open now."""
        if self._open:
            await asyncio.wait(self._open)

    def _settle(self, topic: str, sent: asyncio.Future[object]) -> None:
        if error := (Interrupted("a send was cancelled") if sent.cancelled() else sent.exception()):
            _failed(topic, error)
        self._open.discard(sent)


def _failed(topic: str, error: BaseException) -> NoReturn:
    metrics.FAILED_SENDS.inc()
    log.error("A record for %s was not delivered.", topic)
    abandon(error)
