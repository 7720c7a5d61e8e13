"""Reads the user's topics, and sends each query to its home and each late result to its id."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator

from dejavox.ingest import chunks
from dejavox.runtime.decoder_process import DecoderProcess
from dejavox.runtime.topology import Stream, after_fingerprint
from dejavox.runtime.wire import fitted
from dejavox_agents.decoding import decode
from dejavox_schemas.internal import Fingerprint, Tick
from dejavox_streams.monitoring import metrics
from dejavox_streams.worker.inputs import Slice
from dejavox_streams.worker.worker import Worker

log = logging.getLogger("dejavox")

_SLICE_RECORDS = 32
# The audio of a slice's later records is fetched while its first ones are decoded.
_POINTING_SLICE_RECORDS = 96


def attach(worker: Worker, decoder: DecoderProcess, message_bytes: float) -> None:
    """Register the agent. `message_bytes` is the largest record that the private topics take."""
    most = _POINTING_SLICE_RECORDS if worker.settings.audio_prefixes else _SLICE_RECORDS
    since_tick: Counter[str] = Counter()
    chunk_watch, decoding = chunks.ChunkWatch(), asyncio.Lock()

    @worker.agent(worker.topics.queries, stage="fingerprint", records=most)
    async def fingerprint(stream: AsyncIterator[Slice]) -> None:
        async for records in stream:
            async with decoding:
                fingerprints = [fitted(f, message_bytes) for f in await decode(records, decoder)]
            count(fingerprints, tombstones=records.done - len(fingerprints))
            await worker.send([out for f in fingerprints for out in after_fingerprint(f)])

    if worker.topics.results != worker.topics.queries:
        worker.agent(worker.topics.results, stage="results", records=most)(fingerprint)

    def count(fingerprints: list[Fingerprint], tombstones: int) -> None:
        metrics.RECORDS.labels("tombstone").inc(tombstones)
        for each in fingerprints:
            metrics.count_record(each)
            since_tick[each.outcome] += 1
            if each.query and chunk_watch.began(each.reason):
                log.warning(chunks.ADVICE)

    @worker.on_tick
    async def report_counts() -> None:
        """Send the counts to the first campaign partition, which publishes the heartbeat."""
        if since_tick and worker.settings.heartbeat:
            tick = Tick(checked=since_tick["scored"], rejected=since_tick["rejected"])
            since_tick.clear()
            await worker.send_ticks(Stream.MATCHES, [0], tick)
