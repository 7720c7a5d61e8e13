"""The one-shot check, in a consumer group of its own, so that a slow model holds up no other."""

from collections.abc import AsyncIterator

from dejavox import limits
from dejavox.runtime.decoder_process import DecoderProcess
from dejavox.runtime.topology import after_one_shot
from dejavox_agents.decoding import decode
from dejavox_streams.monitoring import metrics
from dejavox_streams.worker.inputs import Slice
from dejavox_streams.worker.worker import Worker

# Queries whose model passes are made together. A rebalance waits for one such slice.
_SLICE_RECORDS = 8
_STALLED_AFTER_S = 0.75 * limits.MAX_MODEL_SECONDS


def attach(worker: Worker, decoder: DecoderProcess) -> None:
    # Operators know this stage by the name of its role.
    @worker.agent(
        worker.topics.queries,
        stage="distortion",
        records=_SLICE_RECORDS,
        stalled_after_s=_STALLED_AFTER_S,
    )
    async def one_shot(stream: AsyncIterator[Slice]) -> None:
        async for queries in stream:
            # A record that cannot be read has no result. The fingerprint agent counts it.
            results = [f.one_shot for f in await decode(queries, decoder) if f.one_shot]
            for result in results:
                metrics.ONE_SHOT_CHECKS.labels(result.outcome).inc()
            await worker.send([out for result in results for out in after_one_shot(result)])
