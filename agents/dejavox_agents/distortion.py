"""FraudWhistler, in a consumer group of its own, so that a slow model holds up nothing else."""

import asyncio

from dejavox.alerts.terms import json_line
from dejavox.intake import Intake
from dejavox_schemas.internal import Inspection
from dejavox_schemas.public import DeadLetter
from dejavox_streams import metrics
from dejavox_streams.delivery import Batch
from dejavox_streams.records import to_record
from dejavox_streams.worker import Worker

# Queries whose model passes are made together. A rebalance waits for one such batch.
BATCH_RECORDS = 8


def attach(worker: Worker, intake: Intake) -> None:
    @worker.agent(worker.topics.queries)
    async def distortion(batch: Batch) -> None:
        records = [to_record(record) for record in batch.records if record.value is not None]
        results = await asyncio.to_thread(intake, records) if records else []
        checked: list[Inspection] = []
        # Records that are unreadable are the fingerprint agent's to count.
        for inspection in filter(None, (result.inspection for result in results)):
            metrics.DISTORTION_CHECKS.labels(inspection.outcome).inc()
            if inspection.outcome in ("passed", "flagged"):
                checked.append(inspection)
            elif inspection.outcome == "unknown speaker":
                offset, reason = inspection.sighting.position.offset, inspection.why_unchecked
                letter = DeadLetter(*batch.tp, offset, reason or "")
                await worker.outbox.send(worker.topics.dead_letters, json_line(letter))
        await worker.route(
            worker.topics.matches, ((worker.partition_of(i.sighting.tenant), i) for i in checked)
        )
