"""Records travel in batches, and fetching stops while an agent has enough waiting."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from faust.types.tuples import ConsumerMessage
from typing_extensions import override

from dejavox_streams.inputs import Batch

if TYPE_CHECKING:
    from dejavox_streams.faust_patches.correctness import App

_FETCH_BYTES = 8 * 2**20

CONSUMER_OPTIONS = {
    "fetch_max_wait_ms": 50,  # Faust's 1,500 leaves a worker idle two thirds of the time.
    "fetch_max_bytes": _FETCH_BYTES,
    "session_timeout_ms": 10_000,  # Faust's default is a blind minute after a crash.
    "heartbeat_interval_ms": 1_000,
    "metadata_max_age_ms": 30_000,
}


class BatchingThread(driver.AIOKafkaConsumerThread):
    app: "App"

    @override
    async def _fetch_records(
        self, consumer: Any, active_partitions: Any, timeout: Any = None, max_records: Any = None
    ) -> Any:
        """Returns a `Batch` for each partition that has records."""
        self.throttle()
        records = await super()._fetch_records(consumer, active_partitions, timeout, max_records)
        batches = [
            Batch(tp, records[tp], state.position)
            for tp, state in self.partition_states()
            if tp in records
        ]
        self.throttle(batches)
        return batches

    def throttle(self, arriving: Iterable[Batch] = ()) -> None:
        """Stop fetching a topic that has enough waiting, which bounds memory under a backlog.

        Faust counts events however large they are, and its own pause stops no fetching.
        """
        inputs = self.app.inputs
        sizes = {topic: waiting.size for topic, waiting in inputs.topics.items()}
        for batch in arriving:
            if batch.tp.topic in sizes:
                sizes[batch.tp.topic] += batch.size
        for tp, state in self.partition_states():
            is_changelog = tp.topic not in sizes
            has_room = is_changelog or (inputs.is_open and sizes[tp.topic] < _FETCH_BYTES)
            (state.resume if has_room else state.pause)()

    def partition_states(self) -> list[tuple[TP, Any]]:
        """aiokafka's own record of each assigned partition."""
        subscription = self._ensure_consumer()._subscription.subscription
        assignment = subscription and subscription.assignment
        if not assignment:
            return []
        return [(TP(*tp), assignment.state_value(tp)) for tp in assignment.tps]


class BatchingConsumer(driver.Consumer):
    app: "App"

    @override
    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        """An event costs Faust 175 µs, so an input topic gets one event for each whole fetch."""
        batches: Any = await super()._getmany(active_partitions, timeout)
        changelogs, last_of_topic = {}, {}
        for batch in batches:
            if waiting := self.app.inputs.topics.get(batch.tp.topic):
                waiting.add(batch)
                # It carries no records, and its offset is one that Faust will not filter out.
                last_of_topic[batch.tp.topic] = Batch(batch.tp, [], batch.next_offset + 1)
            elif batch.next_offset:
                changelogs[batch.tp] = [batch]
        return changelogs | {batch.tp: [batch] for batch in last_of_topic.values()}

    @override
    def on_buffer_full(self, tp: TP) -> None:
        """Faust would pause a partition whose agent is busy, and sleep for 1 s if all are paused.

        `BatchingThread.throttle` bounds what waits instead.
        """

    @override
    def _to_message(self, tp: TP, record: Batch) -> ConsumerMessage:
        """A changelog's event holds its batch, and an input's holds all that waits in its topic."""
        value: Any = self.app.inputs.topics.get(tp.topic, record)
        offset, generation = record.next_offset - 1, self.app.consumer_generation_id
        return ConsumerMessage(
            *tp, offset, 0, 0, None, None, value, None, 0, 0, tp, generation_id=generation
        )
