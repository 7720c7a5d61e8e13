"""Keeps a worker's health and lag up to date, and ends a worker that has got stuck."""

import logging
from collections import Counter

from dejavox_streams import metrics
from dejavox_streams.exits import Interrupted
from dejavox_streams.faust_patches.correctness import Consumer
from dejavox_streams.health import Health
from dejavox_streams.inputs import Inputs

log = logging.getLogger("dejavox")

# Two of the longest intervals between ticks.
_WARN_AFTER_S = 20


class Watchdog:
    def __init__(self, health: Health, inputs: Inputs, consumer: Consumer) -> None:
        self._health, self._inputs, self._consumer = health, inputs, consumer
        self._has_warned = False
        inputs.on_finished.append(health.progressed)

    def check(self, *, has_state: bool) -> None:
        health = self._health
        if health.ready != self._inputs.is_open:
            health.ready = self._inputs.is_open
            self._log_readiness()
        # Ticks keep a worker with state moving. One with none may simply be idle.
        if self._inputs.is_busy or (health.ready and not has_state):
            health.progressed()
        if self._has_warned != (health.quiet_s > _WARN_AFTER_S):
            self._has_warned = not self._has_warned
            log.warning(
                "Kafka is not answering." if self._has_warned else "Kafka is answering again."
            )
        if health.quiet_s > 2 * health.STALLED_AFTER_S:
            raise Interrupted(f"Nothing has moved for {health.quiet_s:.0f} s")

    def measure_lag(self) -> None:
        lag: Counter[str] = Counter()
        for tp, offset in self._inputs.finished.items():
            lag[tp.topic] += max(self._consumer.end_of(tp) - offset, 0)
        for topic, waiting in self._inputs.topics.items():
            metrics.LAG.labels(waiting.stage).set(lag[topic])

    def _log_readiness(self) -> None:
        if not self._health.ready:
            log.info("Rebalancing.")
            return
        self._health.has_been_ready = True
        counts = Counter(tp.topic for tp in self._consumer.assignment())
        held = (
            f"{waiting.stage} {counts[topic]}" for topic, waiting in self._inputs.topics.items()
        )
        log.info("Ready. Partitions held: %s.", ", ".join(held))
