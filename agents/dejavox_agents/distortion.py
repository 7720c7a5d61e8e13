"""FraudWhistler, in a consumer group of its own, so that a slow model holds up nothing else."""

import asyncio

from dejavox.intake import Intake
from dejavox_schemas.internal import Inspection
from dejavox_streams import metrics
from dejavox_streams.delivery import Batch
from dejavox_streams.records import dead_letter, queries
from dejavox_streams.worker import Worker

# Queries whose model passes are made together. A rebalance waits for one such batch.
BATCH_RECORDS = 8


def attach(worker: Worker, intake: Intake) -> None:
    @worker.agent(worker.topics.queries)
    async def distortion(batches: list[Batch]) -> None:
        records = queries(batches)
        results = await asyncio.to_thread(intake, records) if records else []
        checked: list[Inspection] = []
        # Records that are unreadable are the fingerprint agent's to count.
        for inspection in filter(None, (result.inspection for result in results)):
            metrics.DISTORTION_CHECKS.labels(inspection.outcome).inc()
            if inspection.outcome in ("passed", "flagged"):
                checked.append(inspection)
            elif inspection.outcome == "unknown speaker":
                letter = dead_letter(inspection.sighting.position, inspection.why_unchecked)
                await worker.outbox.send(worker.topics.dead_letters, letter)
        await worker.route(
            worker.topics.matches, ((worker.partition_of(i.sighting.tenant), i) for i in checked)
        )
