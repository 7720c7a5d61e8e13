"""Keeps a worker's health and lag up to date, and ends a worker that has got stuck."""

import logging
import time
from collections import Counter

from dejavox_streams.monitoring import metrics
from dejavox_streams.monitoring.health import Health
from dejavox_streams.worker.exits import Interrupted
from dejavox_streams.worker.faust_patches.correctness import Consumer
from dejavox_streams.worker.inputs import Inputs

log = logging.getLogger("dejavox")

# Two of the longest intervals between ticks.
_WARN_AFTER_S = 20
# A broker that has just started may leave a topic out of one answer about its metadata.
_MISSING_AFTER_S = 12


class Watchdog:
    def __init__(self, health: Health, inputs: Inputs, consumer: Consumer, queries: str) -> None:
        self._health, self._inputs, self._consumer = health, inputs, consumer
        self._queries, self._has_warned = queries, False
        self._saw_queries_at = time.monotonic()
        inputs.on_finished.append(health.progressed)

    def check(self, *, has_state: bool) -> None:
        health, queues = self._health, self._inputs.queues().values()
        is_ready = self._inputs.is_open and not any(queue.is_held for queue in queues)
        if health.ready != is_ready:
            health.ready = is_ready
            self._log_readiness()
        if self._inputs.is_open:
            self._measure_lag(has_state=has_state)
        if health.has_been_ready:
            self._look_for_queries_topic()
        # Two cases count as progress. A busy stage holds up a rebalance, but has its own stall
        # check. Ticks keep a worker with state moving, but one with no state may simply be idle.
        is_busy = any(waiting.in_hand for waiting in self._inputs.topics.values())
        if is_busy or (health.ready and not has_state):
            health.progressed()
        if self._has_warned != (health.quiet_s > _WARN_AFTER_S):
            self._has_warned = not self._has_warned
            log.warning(
                "Kafka is not answering." if self._has_warned else "Kafka is answering again."
            )
        if health.quiet_s > 2 * health.STALLED_AFTER_S:
            raise Interrupted(f"Nothing has moved for {health.quiet_s:.0f} s")

    def _measure_lag(self, *, has_state: bool) -> None:
        for waiting in self._inputs.topics.values():
            queues = waiting.queues.items()
            lag = sum(max(self._consumer.end_of(tp) - q.next_offset, 0) for tp, q in queues)
            metrics.LAG.labels(waiting.stage).set(lag)
        if has_state:
            every = self._inputs.queues().values()
            metrics.RECOVERING.set(sum(queue.is_held or queue.is_previewed for queue in every))

    def _look_for_queries_topic(self) -> None:
        if self._consumer.knows_of(self._queries):
            self._saw_queries_at = time.monotonic()
        is_missing = time.monotonic() - self._saw_queries_at > _MISSING_AFTER_S
        if is_missing != self._health.queries_topic_is_missing:
            self._health.queries_topic_is_missing = is_missing
            if is_missing:
                log.error("The topic %s is gone, so no query is being checked.", self._queries)
            else:
                log.info("The topic %s is back.", self._queries)

    def _log_readiness(self) -> None:
        if not self._health.ready:
            log.info("Rebalancing.")
            return
        self._health.has_been_ready = True
        counts = Counter(tp.topic for tp in self._inputs.queues())
        held = (
            f"{waiting.stage} {counts[topic]}" for topic, waiting in self._inputs.topics.items()
        )
        log.info("Ready. Partitions held: %s.", ", ".join(held))
