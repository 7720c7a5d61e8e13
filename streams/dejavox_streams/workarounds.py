"""Every place where Faust 0.15.3 is overridden, each with its reason.

`delivery` has the rules that these serve. The fault suite fails without them.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import faust
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError, KafkaError
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from faust.types.tuples import ConsumerMessage

from dejavox.ingest.files import now_ms
from dejavox.settings import Settings
from dejavox_streams import connection
from dejavox_streams.delivery import Batch, Progress, abandon

_FETCH_BYTES = 8 * 2**20


class App(faust.App):
    def __init__(
        self,
        group: str,
        settings: Settings,
        checkpoint: Callable[[], Awaitable[None]],
        batch_records: int | None,
    ) -> None:
        super().__init__(
            group,
            broker="kafka://unused",  # The clients are built from `settings`, below.
            web_enabled=False,  # It would serve every table's rows to anyone.
            topic_allow_declare=False,
            topic_disable_leader=True,
            table_standby_replicas=0,  # With 1, each of two workers holds everything.
            recovery_consistency_check=False,
            stream_recovery_delay=0,
            stream_buffer_maxsize=2,  # Changelog batches, of up to a megabyte each.
            broker_max_poll_records=batch_records,
            broker_commit_interval=1.0,
            broker_request_timeout=connection.REQUEST_TIMEOUT_S,
        )
        self.dejavox_settings, self.checkpoint = settings, checkpoint
        self.progress = Progress()

    def _create_directories(self) -> None:
        """Faust would make an empty data folder wherever the worker was started."""

    def _new_transport(self) -> "_Transport":
        return _Transport(self.conf.broker, self)

    _new_producer_transport = _new_transport

    def on_rebalance_end(self) -> None:
        super().on_rebalance_end()
        assert isinstance(self.consumer, Consumer)
        self.consumer.open_inputs()


class Batches(faust.Schema):  # type: ignore[type-arg]
    """No codec: Faust's would skip bad JSON in silence, and would let a producer pick pickle."""

    def loads_key(self, app: Any, message: Any, **options: Any) -> None:
        return None

    def loads_value(self, app: Any, message: Any, **options: Any) -> Any:
        return message.value


class Producer(driver.Producer):
    app: App

    @property
    def client(self) -> AIOKafkaProducer:
        return self._ensure_producer()

    def _new_producer(self, transactional_id: str | None = None) -> AIOKafkaProducer:
        return connection.new_producer(self.app.dejavox_settings)

    async def flush(self) -> None:
        """Faust calls this before every commit and rebalance. Its own ignores failed sends."""
        if self._producer is not None:
            await self.app.checkpoint()


class _Readable:
    """The partitions that may be read at this moment.

    Faust passes a set, and aiokafka reads an empty one as "all": Faust then discards what comes
    back. Faust also resumes inputs before it has sought them, so here they wait for `open_inputs`.
    """

    def __init__(self, consumer: "Consumer") -> None:
        self._consumer = consumer

    def __contains__(self, tp: TP) -> bool:
        consumer = self._consumer
        return tp in consumer._active_partitions and (
            consumer.inputs_open or consumer._is_changelog_tp(tp)
        )


class _Thread(driver.AIOKafkaConsumerThread):
    app: App

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reached: dict[TP, int] = {}

    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        return AIOKafkaConsumer(
            **connection.client_options(self.app.dejavox_settings),
            group_id=self.app.conf.id,
            partition_assignment_strategy=[self.app.assignor],
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",  # Faust reads aborted records.
            fetch_max_wait_ms=50,  # Faust's 1,500 leaves a worker idle two thirds of the time.
            fetch_max_bytes=_FETCH_BYTES,
            max_poll_records=self.app.conf.broker_max_poll_records,
            max_poll_interval_ms=1_000_000,
            session_timeout_ms=10_000,  # Faust's default is a blind minute after a crash.
            heartbeat_interval_ms=1_000,
            rebalance_timeout_ms=60_000,
            metadata_max_age_ms=30_000,
        )

    async def _fetch_records(
        self, consumer: Any, active_partitions: Any, timeout: Any = None, max_records: Any = None
    ) -> Any:
        """A `Batch` for each partition that has moved, even if only past transaction markers."""
        self.throttle()
        records = await super()._fetch_records(consumer, active_partitions, timeout, max_records)
        batches = []
        for tp, state in self._states():
            readable = tp in active_partitions and state.has_valid_position
            if tp in records or (readable and self._reached.get(tp) != state.position):
                self._reached[tp] = state.position
                batches.append(Batch(tp, records.get(tp, []), state.position))
        self.throttle(batches)
        return batches

    def throttle(self, arriving: Iterable[Batch] = ()) -> None:
        """Stop fetching a topic that has enough waiting.

        Faust counts events however large they are, and its own pause stops no fetching.
        """
        assert isinstance(self.consumer, Consumer)
        waiting = self.app.progress.waiting_bytes.copy()
        for batch in arriving:
            waiting[batch.tp.topic] += batch.size
        changelogs = self.app.tables.changelog_topics
        for tp, state in self._states():
            room = self.consumer.inputs_open and waiting[tp.topic] < _FETCH_BYTES
            (state.resume if room or tp.topic in changelogs else state.pause)()

    def _states(self) -> list[tuple[TP, Any]]:
        subscription = self._ensure_consumer()._subscription.subscription
        assignment = subscription and subscription.assignment
        return (
            [(TP(*tp), assignment.state_value(tp)) for tp in assignment.tps] if assignment else []
        )

    async def seek_to_committed(self) -> Mapping[TP, int]:
        sought: Mapping[TP, int] = await self.call_thread(self._seek_inputs)
        return sought

    async def _seek_inputs(self) -> Mapping[TP, int]:
        """With no commit, queries are read from one window back, and the rest from the start."""
        consumer, settings = self._ensure_consumer(), self.app.dejavox_settings
        inputs = [
            tp for tp in consumer.assignment() if tp.topic not in self.app.tables.changelog_topics
        ]
        starts = {tp: await consumer.committed(tp) for tp in inputs}
        if fresh := [tp for tp in inputs if starts[tp] is None]:
            starts |= await consumer.beginning_offsets(fresh)
        if fresh := [tp for tp in fresh if tp.topic == settings.topic]:
            ends = await consumer.end_offsets(fresh)
            since_ms = now_ms() - settings.rules.window_ms
            for tp, found in (
                await consumer.offsets_for_times(dict.fromkeys(fresh, since_ms))
            ).items():
                starts[tp] = found.offset if found else ends[tp]
        for tp, offset in starts.items():
            consumer.seek(tp, offset)
        self._reached.clear()
        # Zero turns off Faust's own filter on offsets, which keeps values from before a rebalance.
        return {TP(*tp): 0 for tp in inputs}

    async def confirm_membership(self, tp: TP) -> None:
        """Commit a partition's offset again, which fails if the group has gone on without us."""

        async def commit_again() -> None:
            consumer, partition = self._ensure_consumer(), TopicPartition(*tp)
            await consumer.commit({partition: await consumer.committed(partition) or 0})

        await self.call_thread(commit_again)

    async def _commit(self, offsets: Mapping[TP, int]) -> bool:
        """Faust crashes on any failed commit. All that one costs is some work done twice."""
        try:
            await self._ensure_consumer().commit(
                {TopicPartition(*tp): o for tp, o in offsets.items()}
            )
        except KafkaError as error:
            if not (error.retriable or isinstance(error, CommitFailedError | IllegalStateError)):
                abandon(error)
            return False
        return True

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust logs errors about partitions that are merely idle. `health` watches instead."""

    verify_recovery_event_path = verify_event_path


class Consumer(driver.Consumer):
    app: App
    _thread: _Thread

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.inputs_open = False
        # Each assignment is a new object, so that a step begun under an old one can tell.
        self._term: object | None = None
        self._sought_in: object | None = None
        self._sent: dict[TP, int] = {}

    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        self.inputs_open, self._term = False, None
        await super().on_partitions_revoked(revoked)
        self.app.progress.reset()
        self._sent.clear()

    async def on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        self._term = object()
        await super().on_partitions_assigned(assigned, generation_id)

    async def perform_seek(self) -> None:
        term = self._term
        await super().perform_seek()
        self._sought_in = term

    def open_inputs(self) -> None:
        """Once tables are recovered, inputs are sought, and Faust has cleared its queues."""
        if self._term is not None and (self._sought_in is self._term or not self.assignment()):
            self.app.progress.reset()
            self.inputs_open = True
            self.finish([])

    async def confirm_membership(self, tp: TP) -> None:
        await self._thread.confirm_membership(tp)

    def end_of(self, tp: TP) -> int:
        """As of the last fetch."""
        try:
            return self.highwater(tp) or 0
        except AssertionError:  # A rebalance has just begun, in the other thread.
            return 0

    def finish(self, batches: list[Batch]) -> None:
        """Mark them as done, and fetch more if there is now room."""
        self.app.progress.finish(batches)
        self._thread.thread_loop.call_soon_threadsafe(self._thread.throttle)

    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        """An event costs Faust 175 µs, so an input topic gets one for each fetch."""
        batches: Any = await super()._getmany(_Readable(self), timeout)  # type: ignore[arg-type]
        events, inputs = {}, {}
        for batch in batches:
            if not self._is_changelog_tp(batch.tp):
                self.app.progress.fetched(batch)
                inputs[batch.tp.topic] = Batch(batch.tp, [], batch.next_offset + 1)
            elif batch.next_offset:
                events[batch.tp] = [batch]
        return events | {notice.tp: [notice] for notice in inputs.values()}

    def _to_message(self, tp: TP, record: Batch) -> ConsumerMessage:
        value: Any = record
        offset, generation = record.next_offset - 1, self.app.consumer_generation_id
        return ConsumerMessage(
            *tp, offset, 0, 0, None, None, value, None, 0, 0, tp, generation_id=generation
        )

    def on_buffer_full(self, tp: TP) -> None:
        """`throttle` does this. Faust's pausing and resuming can undo a rebalance's."""

    on_buffer_drop = on_buffer_full

    async def _add_gap(self, tp: TP, offset_from: int, offset_to: int) -> None:
        """`Progress` needs no record of gaps."""

    def _filter_committable_offsets(self, tps: Iterable[TP]) -> dict[TP, int]:
        self._acked.clear()
        self._acked_index.clear()
        return {tp: o for tp, o in self.app.progress.finished.items() if self._sent.get(tp) != o}

    async def _commit(self, offsets: Mapping[TP, int]) -> bool:
        if committed := await super()._commit(offsets):
            self._sent |= offsets
        return committed


class _Transport(driver.Transport):
    Consumer = Consumer
    Producer = Producer
