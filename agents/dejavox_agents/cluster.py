"""The windowed agent: keeps hash buckets in RocksDB, and clusters each posting by DTW."""

from pathlib import Path

from dejavox.detect import cluster as stage
from dejavox_schemas.internal import Match, Posting, Tick
from dejavox_streams import metrics
from dejavox_streams.delivery import Batch
from dejavox_streams.records import messages
from dejavox_streams.worker import Worker


def attach(worker: Worker, folder: Path) -> None:
    topics, rules = worker.topics, worker.settings.rules
    buckets = worker.table(topics.buckets, folder)

    @worker.agent(topics.postings, stateful=True)
    async def cluster(batches: list[Batch]) -> None:
        matches: dict[Match, None] = {}  # Several of a query's keys may find the same one.
        for number, now_ms, message in messages(batches):
            partition = buckets.partitions[number]
            partition.step(now_ms)
            if isinstance(message, Posting):
                result = stage.cluster(message, partition.table, rules)
                matches |= dict.fromkeys(result.matches)
                if result.evicted:
                    metrics.EVICTIONS.inc(result.evicted)
            else:
                partition.expire(now_ms)
        await worker.route(
            topics.matches, ((worker.partition_of(m.new.tenant), m) for m in matches)
        )

    @worker.timer
    async def tick() -> None:
        await worker.route(topics.postings, ((n, Tick()) for n in worker.owned(topics.postings)))
