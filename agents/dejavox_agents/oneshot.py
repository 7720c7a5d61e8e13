"""The one-shot check, in a consumer group of its own, so that a slow model holds up no other."""

from faust.types import StreamT

from dejavox import limits
from dejavox.runtime.decoder_process import DecoderProcess
from dejavox.runtime.topology import after_one_shot
from dejavox_agents.decoding import decode
from dejavox_streams import metrics
from dejavox_streams.inputs import Waiting
from dejavox_streams.worker import Worker

# Queries whose model passes are made together. A rebalance waits for one such slice.
_SLICE_RECORDS = 8


def attach(worker: Worker, decoder: DecoderProcess) -> None:
    # Operators know this stage by the name of its role.
    queries = worker.input(worker.topics.queries, "distortion", 0.75 * limits.MAX_MODEL_SECONDS)

    @worker.app.agent(queries)
    async def one_shot(stream: StreamT[Waiting]) -> None:
        async for waiting in stream:
            while await waiting.has_work():
                with waiting.take(_SLICE_RECORDS) as work:
                    # A record that cannot be read has no result. The fingerprint agent counts it.
                    results = [f.one_shot for f in await decode(work, decoder) if f.one_shot]
                    for result in results:
                        metrics.ONE_SHOT_CHECKS.labels(result.outcome).inc()
                    await worker.send([out for result in results for out in after_one_shot(result)])
