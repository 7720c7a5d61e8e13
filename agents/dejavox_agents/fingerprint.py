"""Reads the user's topics, and sends each query to its home and each late result to its id."""

import asyncio
import logging
from collections import Counter

from faust.types import StreamT

from dejavox.ingest import chunks
from dejavox.runtime.decoder_process import DecoderProcess
from dejavox.runtime.topology import Stream, after_fingerprint
from dejavox.runtime.wire import fitted
from dejavox_agents.decoding import decode
from dejavox_schemas.internal import Tick
from dejavox_streams import metrics
from dejavox_streams.inputs import Waiting
from dejavox_streams.worker import Worker

log = logging.getLogger("dejavox")

_SLICE_RECORDS = 32
# The audio of a slice's later records is fetched while its first ones are decoded.
_POINTING_SLICE_RECORDS = 96


def attach(worker: Worker, decoder: DecoderProcess, message_bytes: float) -> None:
    """`message_bytes` is the largest record that the private topics take."""
    most = _POINTING_SLICE_RECORDS if worker.settings.audio_prefixes else _SLICE_RECORDS
    since_tick: Counter[str] = Counter()
    chunk_watch, decoding = chunks.ChunkWatch(), asyncio.Lock()

    async def fingerprint(stream: StreamT[Waiting]) -> None:
        async for waiting in stream:
            while await waiting.has_work():
                with waiting.take(most) as work:
                    async with decoding:
                        decoded = await decode(work, decoder)
                    fingerprints = [fitted(each, message_bytes) for each in decoded]
                    metrics.RECORDS.labels("tombstone").inc(work.done - len(fingerprints))
                    for each in fingerprints:
                        metrics.count_record(each)
                        since_tick[each.outcome] += 1
                        if each.query and chunk_watch.began(each.reason):
                            log.warning(chunks.ADVICE)
                    await worker.send([out for f in fingerprints for out in after_fingerprint(f)])

    topics = worker.topics
    worker.app.agent(worker.input(topics.queries, stage="fingerprint"))(fingerprint)
    if topics.results != topics.queries:
        worker.app.agent(worker.input(topics.results, stage="results"), name="results")(fingerprint)

    @worker.on_tick
    async def report_counts() -> None:
        """They are for the heartbeat, which the campaign agent's first partition sends."""
        if since_tick and worker.settings.heartbeat:
            tick = Tick(checked=since_tick["scored"], rejected=since_tick["rejected"])
            since_tick.clear()
            await worker.send_ticks(Stream.MATCHES, [0], tick)
