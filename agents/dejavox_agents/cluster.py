"""The windowed agent: keeps buckets in RocksDB, and compares each posting with its bucket."""

from pathlib import Path

from faust.types import StreamT

from dejavox.runtime.topology import Stream
from dejavox.stages.outputs import Output
from dejavox_streams import records
from dejavox_streams.inputs import Waiting
from dejavox_streams.worker import Worker


def attach(worker: Worker, folder: Path) -> None:
    buckets = worker.table(worker.topics.buckets, folder)

    @worker.app.agent(worker.input(worker.topics.postings, stage="cluster"))
    async def cluster(stream: StreamT[Waiting]) -> None:
        async for waiting in stream:
            with waiting.take() as batches:
                outputs: list[Output] = []
                for number, postings, time_ms in records.messages(batches):
                    outputs += buckets.partition(number).process(Stream.POSTINGS, postings, time_ms)
                await worker.send(outputs)

    @worker.on_tick
    async def tick() -> None:
        """A tick that comes back through Kafka shows that an idle worker is not stuck."""
        await worker.send_ticks(Stream.POSTINGS)
