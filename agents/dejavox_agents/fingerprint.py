"""Reads the user's topic, and sends each posting to the partition that holds its bucket."""

import asyncio
import logging
from collections import Counter

from faust.types import StreamT

from dejavox.ingest import chunks
from dejavox.runtime.decoder_process import DecoderProcess
from dejavox.runtime.topology import Stream, after_fingerprint
from dejavox_schemas.internal import Tick
from dejavox_streams import metrics, records
from dejavox_streams.inputs import Waiting
from dejavox_streams.worker import Worker

log = logging.getLogger("dejavox")


def attach(worker: Worker, decoder: DecoderProcess) -> None:
    since_tick: Counter[str] = Counter()
    chunk_watch = chunks.ChunkWatch()

    @worker.app.agent(worker.input(worker.topics.queries, stage="fingerprint"))
    async def fingerprint(stream: StreamT[Waiting]) -> None:
        async for waiting in stream:
            with waiting.take() as batches:
                queries = records.queries(batches)
                tombstones = sum(len(batch.records) for batch in batches) - len(queries)
                metrics.RECORDS.labels("tombstone").inc(tombstones)
                fingerprints = await asyncio.to_thread(decoder, queries) if queries else []
                for each in fingerprints:
                    metrics.RECORDS.labels(each.outcome).inc()
                    since_tick[each.outcome] += 1
                    if each.outcome != "filtered" and chunk_watch.began(each.reason):
                        log.warning(chunks.ADVICE)
                await worker.send([out for each in fingerprints for out in after_fingerprint(each)])

    @worker.on_tick
    async def report_counts() -> None:
        """They are for the heartbeat, which the campaign agent's first partition sends."""
        if since_tick and worker.settings.heartbeat:
            tick = Tick(checked=since_tick["scored"], rejected=since_tick["rejected"])
            since_tick.clear()
            await worker.send_ticks(Stream.MATCHES, [0], tick)
