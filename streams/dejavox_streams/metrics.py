"""Prometheus metrics. No label holds an account, a source, or any other text from a record."""

import os
from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

from dejavox.stages.outputs import Evicted, Output, Spared
from dejavox_schemas.finding import Finding
from dejavox_schemas.public import Verdict

RECORDS = Counter("dejavox_records", "Records read from the queries topic", ["outcome"])
ALERTS = Counter("dejavox_alerts", "Alerts sent", ["kind", "severity"])
FLAGGED = Counter("dejavox_flagged", "Queries flagged", ["verdict"])
ALLOWED = Counter("dejavox_allowed", "Queries spared by the allow-list", ["entry"])
ONE_SHOT_CHECKS = Counter("dejavox_distortion_checks", "Queries put to the model", ["outcome"])
EVICTIONS = Counter("dejavox_evictions", "Postings that a full bucket gave up within the window")
FAILED_SENDS = Counter("dejavox_failed_sends", "Records that the broker did not take")
RESTARTS = Counter("dejavox_restarts", "Times the worker started again from its last commit")
OPEN_FINDINGS = Gauge("dejavox_open_findings", "Findings that have not closed")
LAG = Gauge("dejavox_lag_records", "Records waiting in this worker's partitions", ["stage"])
READY = Gauge("dejavox_ready", "1 when state is recovered and the worker is consuming")
PROGRESS = Gauge("dejavox_last_progress_timestamp_seconds", "When the worker last got work done")
BUSY = Counter("dejavox_stage_busy_seconds", "Time spent working", ["stage"])
LATENCY = Histogram(
    "dejavox_stage_latency_seconds",
    "From a record's Kafka timestamp until the stage had finished with it",
    ["stage"],
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, 3600),
)

for _outcome in ("scored", "unscorable", "rejected", "filtered", "tombstone"):
    RECORDS.labels(_outcome)


def count(outputs: Iterable[Output]) -> None:
    for output in outputs:
        match output:
            case Finding():
                ALERTS.labels(output.kind.value, output.severity.name.lower()).inc()
            case Verdict():
                FLAGGED.labels(output.verdict).inc()
            case Spared():
                ALLOWED.labels(output.entry).inc()
            case Evicted():
                EVICTIONS.inc(output.rows)


# A failed send ends the process, so its count is handed on to the process that takes over.
CARRIED = "_DEJAVOX_COUNTS"


def carry_over() -> str:
    RESTARTS.inc()
    return " ".join(str(next(iter(c.collect())).samples[0].value) for c in (FAILED_SENDS, RESTARTS))


for _counter, _count in zip(
    (FAILED_SENDS, RESTARTS), os.environ.pop(CARRIED, "0 0").split(), strict=True
):
    _counter.inc(float(_count))
