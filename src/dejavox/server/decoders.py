"""Fingerprints one record at a time in each of a few child processes."""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from dejavox.ingest.records import Record
from dejavox.runtime.decoder_pool import usable_cores
from dejavox.runtime.decoder_process import DecoderProcess
from dejavox.server import metrics
from dejavox.settings import Settings
from dejavox_schemas.internal import Fingerprint


class Decoders:
    def __init__(self, settings: Settings, jobs: int) -> None:
        self._settings, self._jobs = settings, jobs
        self._children: list[DecoderProcess] = []
        self._idle: queue.SimpleQueue[DecoderProcess] = queue.SimpleQueue()
        self._threads, self._thread_limit = ThreadPoolExecutor(jobs), ExitStack()

    async def start(self, secret: bytes) -> None:
        has_model = bool(self._settings.model)
        if has_model:
            from dejavox.oneshot.threads import child_threads

            # The limit lasts until `close`, so that it also binds a child that replaces a dead one.
            self._thread_limit.enter_context(child_threads(max(usable_cores() // self._jobs, 1)))
        for _ in range(self._jobs):
            self._children.append(DecoderProcess(self._settings, secret, one_shot=has_model))
        for child in self._children:
            await asyncio.to_thread(child.wait_until_ready)
            self._idle.put(child)

    async def fingerprint(self, record: Record) -> Fingerprint:
        return await asyncio.wrap_future(self._threads.submit(self._fingerprint, record))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.close()
        self._thread_limit.close()

    def _fingerprint(self, record: Record) -> Fingerprint:
        child = self._idle.get()
        try:
            return child([record])[0]
        finally:
            while child.failures:
                metrics.CRASHES.labels(child.failures.pop()).inc()
            self._idle.put(child)
