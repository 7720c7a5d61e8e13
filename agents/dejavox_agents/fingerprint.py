"""Reads the user's topic, and sends each posting to the partition that holds its bucket."""

import asyncio
import logging
from collections import Counter

from dejavox.ingest import chunks
from dejavox.intake import Intake
from dejavox_schemas.internal import Posting, Tick
from dejavox_streams import metrics
from dejavox_streams.delivery import Batch
from dejavox_streams.records import dead_letter, queries
from dejavox_streams.worker import Worker


def attach(worker: Worker, intake: Intake) -> None:
    topics, partitions = worker.topics, worker.deployment.partitions
    since_tick: Counter[str] = Counter()
    watch = chunks.ChunkWatch()

    @worker.agent(topics.queries)
    async def fingerprint(batches: list[Batch]) -> None:
        records = queries(batches)
        metrics.RECORDS.labels("tombstone").inc(sum(len(b.records) for b in batches) - len(records))
        results = await asyncio.to_thread(intake, records) if records else []
        postings: list[Posting] = []
        for record, result in zip(records, results, strict=True):
            metrics.RECORDS.labels(result.outcome).inc()
            since_tick[result.outcome] += 1
            postings += result.postings
            if result.outcome != "filtered" and watch.began(result.reason):
                logging.getLogger("dejavox").warning(chunks.ADVICE)
            if result.outcome == "rejected":
                letter = dead_letter(record.position, result.reason)
                await worker.outbox.send(topics.dead_letters, letter)
        await worker.route(
            topics.postings, ((int.from_bytes(p.key) % partitions, p) for p in postings)
        )

    @worker.timer
    async def report() -> None:
        """For the heartbeat, which the campaign agent's first partition sends."""
        if since_tick and worker.settings.heartbeat:
            tick = Tick(checked=since_tick["scored"], rejected=since_tick["rejected"])
            since_tick.clear()
            await worker.route(topics.matches, [(0, tick)])
