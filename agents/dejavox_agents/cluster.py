"""The windowed agent: keeps queries and buckets in RocksDB, and compares each new query."""

from collections.abc import AsyncIterator

from dejavox.stages.cluster.stage import ClusterStage
from dejavox_streams.worker.inputs import Slice
from dejavox_streams.worker.stores import TableStores
from dejavox_streams.worker.worker import Worker


def attach(worker: Worker, buckets: TableStores[ClusterStage]) -> None:
    @worker.agent(worker.topics.postings, stage="cluster", records=256)
    async def cluster(stream: AsyncIterator[Slice]) -> None:
        async for postings in stream:
            await worker.process(buckets, postings)

    @worker.on_tick
    async def tick() -> None:
        """Send a tick through Kafka. Its return shows that an idle worker is not stuck."""
        await worker.send_ticks(buckets.stream)
