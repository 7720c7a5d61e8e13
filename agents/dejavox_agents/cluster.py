"""The windowed agent: keeps queries and buckets in RocksDB, and compares each new query."""

from faust.types import StreamT

from dejavox.runtime.topology import Stream
from dejavox_streams.inputs import Waiting
from dejavox_streams.tables import Tables
from dejavox_streams.worker import Worker

_SLICE_RECORDS = 256


def attach(worker: Worker, buckets: Tables) -> None:
    worker.keep(buckets)

    @worker.app.agent(worker.input(worker.topics.postings, stage="cluster"))
    async def cluster(stream: StreamT[Waiting]) -> None:
        async for waiting in stream:
            while await waiting.has_work():
                with waiting.take(_SLICE_RECORDS) as work:
                    records = (
                        (buckets.partitions[r.partition], r) for r in work.until_time_is_up()
                    )
                    await worker.process(Stream.POSTINGS, records)

    @worker.on_tick
    async def tick() -> None:
        """A tick that comes back through Kafka shows that an idle worker is not stuck."""
        await worker.send_ticks(Stream.POSTINGS)
