"""The one-shot check, in a consumer group of its own, so that a slow model holds up no other."""

import asyncio

from faust.types import StreamT

from dejavox.runtime.decoder_process import DecoderProcess
from dejavox.runtime.topology import after_one_shot
from dejavox_streams import metrics, records
from dejavox_streams.inputs import Waiting
from dejavox_streams.worker import Worker

# Queries whose model passes are made together. A rebalance waits for one such batch.
BATCH_RECORDS = 8


def attach(worker: Worker, decoder: DecoderProcess) -> None:
    # Operators know this stage by the name of its role.
    @worker.app.agent(worker.input(worker.topics.queries, stage="distortion"))
    async def one_shot(stream: StreamT[Waiting]) -> None:
        async for waiting in stream:
            with waiting.take() as batches:
                queries = records.queries(batches)
                fingerprints = await asyncio.to_thread(decoder, queries) if queries else []
                # A record that cannot be read has no result. The fingerprint agent counts it.
                results = [each.one_shot for each in fingerprints if each.one_shot]
                for result in results:
                    metrics.ONE_SHOT_CHECKS.labels(result.outcome).inc()
                await worker.send([out for result in results for out in after_one_shot(result)])
