"""A server's Prometheus metrics. No label holds any text from a request."""

import itertools
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from dejavox.server.inquiry import Cause
from dejavox_schemas.finding import Kind, Severity
from dejavox_schemas.public import Outcome, Query

# The default registry may hold a worker's metrics, which would all read zero here.
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _counter(name: str, about: str, **labels: list[str]) -> Counter:
    """Create a counter, with every combination of labels initialised to zero.

    Otherwise Prometheus's `increase` would miss the first increment of each series.
    """
    counter = Counter(f"dejavox_serve_{name}", about, list(labels), registry=REGISTRY)
    for values in itertools.product(*labels.values()) if labels else ():
        counter.labels(*values)
    return counter


def _gauge(name: str, about: str) -> Gauge:
    return Gauge(f"dejavox_serve_{name}", about, registry=REGISTRY)


ANSWERS = _counter(
    "answers",
    "Records answered",
    verdict=[*(outcome for outcome in get_args(Outcome) if outcome != "duplicate"), "result"],
)
UNCHECKED = _counter("unchecked", "Answers of `unchecked`", cause=[c.name.lower() for c in Cause])
REFUSED = _counter(
    "refused",
    "Requests turned away unread",
    status=["400", "401", "403", "404", "405", "408", "413", "415"],
)
LOST = _counter("lost", "Records that were taken in hand and could not be stored")
CUT_OFF = _counter("cut_off", "Connections that the server ended", cause=["quiet", "too_many"])
DROPPED = _counter("dropped_fields", "Fields dropped or cut", field=[*Query.__struct_fields__[1:]])
CRASHES = _counter("crashes", "Child processes that crashed or hung", part=["decoder", "model"])
ALERTS = _counter(
    "alerts",
    "Alerts printed, with no broker",
    kind=[kind.value for kind in Kind],
    severity=[severity.name.lower() for severity in Severity],
)
READY = _gauge("ready", "1 when the server can check queries")
IN_HAND = _gauge("records_in_hand", "Records that are being decoded or stored")
CONNECTIONS = _gauge("connections", "Open connections")
LATENCY = Histogram(
    "dejavox_serve_latency_seconds",
    "From the end of a request's body until its answer",
    buckets=(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10),
    registry=REGISTRY,
)
