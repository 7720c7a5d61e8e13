"""Joins matches into campaigns, and publishes findings and verdicts."""

import asyncio
from pathlib import Path

from dejavox.alerts import Formatter
from dejavox.alerts.heartbeat import Heartbeat
from dejavox.alerts.terms import json_line
from dejavox.allowlist import AllowList
from dejavox.detect.campaign import Campaigns, Published
from dejavox.detect.ledger import Ledger
from dejavox_schemas.internal import Inspection, Match, Tick
from dejavox_streams import metrics
from dejavox_streams.delivery import Batch
from dejavox_streams.records import messages
from dejavox_streams.worker import Worker


def attach(worker: Worker, folder: Path, formatter: Formatter, allow_list: AllowList) -> None:
    topics, rules = worker.topics, worker.settings.rules
    campaigns = worker.table(topics.campaigns, folder)
    heartbeat = Heartbeat(worker.settings)

    @worker.agent(topics.matches, stateful=True)
    async def campaign(batches: list[Batch]) -> None:
        out = Published()
        for number, now_ms, message in messages(batches):
            partition = campaigns.partitions[number]
            partition.step(now_ms)
            stage = Campaigns(partition.table, rules, allow_list.entries, out)
            if isinstance(message, Match):
                stage.join(message)
            elif isinstance(message, Inspection):
                stage.inspect(message)
            elif isinstance(message, Tick):
                stage.close()
                partition.expire(now_ms)
                if number == 0:
                    out.findings += heartbeat.beat(message, now_ms)
        await publish(out)

    async def publish(out: Published) -> None:
        for finding in out.findings:
            await worker.outbox.send(topics.alerts, formatter(finding), key=finding.uid.encode())
            metrics.ALERTS.labels(finding.kind.value, finding.severity.name.lower()).inc()
        for verdict in out.flagged:
            key = (verdict.campaign or "").encode()
            await worker.outbox.send(topics.flagged, json_line(verdict), key=key)
            metrics.FLAGGED.labels(verdict.verdict).inc()
        for name in out.allowed:
            metrics.ALLOWED.labels(name).inc()

    @worker.timer
    async def tick() -> None:
        await asyncio.to_thread(allow_list.refresh)
        for entry in allow_list.entries:
            metrics.ALLOWED.labels(entry.name)  # So that an unused entry shows, at zero.
        partitions = campaigns.partitions.values()
        metrics.OPEN_FINDINGS.set(sum(len(Ledger(p.table).open_since()) for p in partitions))
        await worker.route(topics.matches, ((n, Tick()) for n in worker.owned(topics.matches)))
