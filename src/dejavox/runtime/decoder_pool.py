"""Fingerprints a stream of records on every core, and gives them back in order."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from dejavox.ingest.records import Record
from dejavox.runtime.decoder_process import DecoderProcess
from dejavox.settings import Settings
from dejavox_schemas.internal import Fingerprint

_BATCH_RECORDS, _BATCH_BYTES = 32, 2 * 2**20
# One process clusters for all of the children, and more than this many would outrun it.
_MOST_CHILDREN = 8
# A child takes a second to start, so another is added only after this much input.
_BYTES_PER_CHILD = 16 * 2**20
_BUSY_WAIT_S, _IDLE_WAIT_S = 0.002, 0.25


class DecoderPool:
    def __init__(self, settings: Settings, secret: bytes, jobs: int | None = None) -> None:
        self._new_child = partial(DecoderProcess, settings, secret, one_shot=bool(settings.model))
        self._jobs = jobs or min(usable_cores(), _MOST_CHILDREN)
        self._children = [self._new_child()]
        self._idle: queue.SimpleQueue[DecoderProcess] = queue.SimpleQueue()
        self._idle.put(self._children[0])
        self._threads = ThreadPoolExecutor(self._jobs)

    def __call__(
        self, records: Iterable[Record], on_idle: Callable[[], object] = lambda: None
    ) -> Iterator[Fingerprint]:
        """A record that arrives alone, as from a pipe, is answered without waiting for more.

        While there is no input, `on_idle` is called a few times a second.
        """
        waiting = _ReadAhead(records)
        running: deque[Future[list[Fingerprint]]] = deque()
        read = 0
        while (batch := waiting.take(_BUSY_WAIT_S if running else _IDLE_WAIT_S)) is not None:
            if batch:
                read += sum(len(record.value) for record in batch)
                if len(self._children) < min(self._jobs, 1 + read // _BYTES_PER_CHILD):
                    self._children.append(self._new_child())
                    self._idle.put(self._children[-1])
                running.append(self._threads.submit(self._fingerprint, batch))
            if not running:
                on_idle()
            elif not batch or len(running) > 2 * len(self._children):
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()
        waiting.raise_any_error()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.close()

    def _fingerprint(self, batch: list[Record]) -> list[Fingerprint]:
        child = self._idle.get()
        try:
            return child(batch)
        finally:
            self._idle.put(child)


class _ReadAhead:
    """Reads one batch ahead in a thread, since reading may block for as long as it likes."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._changed = threading.Condition()
        self._batch: list[Record] = []
        self._bytes = 0
        self._ended = False
        self._error: Exception | None = None
        threading.Thread(target=self._read, args=(records,), daemon=True).start()

    def take(self, timeout_s: float) -> list[Record] | None:
        """What has been read so far, which may be nothing, or None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._batch or self._ended, timeout_s)
            batch, self._batch, self._bytes = self._batch, [], 0
            self._changed.notify()
            return None if self._ended and not batch else batch

    def raise_any_error(self) -> None:
        if self._error:
            raise self._error

    def _read(self, records: Iterable[Record]) -> None:
        try:
            for record in records:
                with self._changed:
                    self._changed.wait_for(
                        lambda: len(self._batch) < _BATCH_RECORDS and self._bytes < _BATCH_BYTES
                    )
                    self._batch.append(record)
                    self._bytes += len(record.value)
                    self._changed.notify()
        except Exception as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
