"""Joins matches into campaigns, and publishes findings and verdicts."""

from pathlib import Path

from dejavox.alerts import Formatter
from dejavox.alerts.heartbeat import Heartbeat
from dejavox.alerts.terms import json_line
from dejavox.detect import campaign as stage
from dejavox.detect.ledger import Ledger
from dejavox_schemas.finding import Finding
from dejavox_schemas.internal import Match, Tick
from dejavox_schemas.public import Verdict
from dejavox_streams import metrics
from dejavox_streams.delivery import Batch
from dejavox_streams.records import messages
from dejavox_streams.worker import Worker


def attach(worker: Worker, folder: Path, formatter: Formatter) -> None:
    topics, rules = worker.topics, worker.settings.rules
    campaigns = worker.table(topics.campaigns, folder)
    heartbeat = Heartbeat(worker.settings)

    @worker.agent(topics.matches, stateful=True)
    async def campaign(batch: Batch) -> None:
        partition = campaigns.partitions[batch.tp.partition]
        findings: list[Finding] = []
        flagged: list[Verdict] = []
        for now_ms, message in messages(batch):
            table = partition.step(now_ms)
            if isinstance(message, Match):
                published = stage.join(message, table, rules)
                findings += published.findings
                flagged += published.flagged.values()
            elif isinstance(message, Tick):
                findings += stage.close_silent(table, rules)
                partition.expire(now_ms)
                if batch.tp.partition == 0:
                    findings += heartbeat.beat(message, now_ms)
        for finding in findings:
            await worker.outbox.send(topics.alerts, formatter(finding), key=finding.uid.encode())
            metrics.ALERTS.labels(finding.kind.value, finding.severity.name.lower()).inc()
        for verdict in flagged:
            key = (verdict.campaign or "").encode()
            await worker.outbox.send(topics.flagged, json_line(verdict), key=key)
            metrics.FLAGGED.labels(verdict.verdict).inc()

    @worker.timer
    async def tick() -> None:
        partitions = campaigns.partitions.values()
        metrics.OPEN_FINDINGS.set(sum(len(Ledger(p.table).open_since()) for p in partitions))
        await worker.route(topics.matches, ((n, Tick()) for n in worker.owned(topics.matches)))
