"""Each of the patches that correctness depends on has a scenario, which fails without that patch.

A scenario works on a real `Worker` that has not been started. It takes the steps that Faust's tasks
and its consumer thread would take, one at a time on one event loop, so that a race has one outcome.
"""

import ast
import asyncio
import inspect
import subprocess
import sys
from collections.abc import Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import AsyncMock

import msgspec
import pytest
from aiokafka import ConsumerRecord, TopicPartition
from confluent_kafka import Producer
from faust.types import TP
from yarl import URL

from dejavox.alerts import Formatter
from dejavox.ingest.files import now_ms
from dejavox.runtime.allowlist import AllowList
from dejavox.runtime.topology import Topology
from dejavox.settings import Settings
from dejavox.state.table import GROUP_BYTES
from dejavox_streams import connection, inputs, outbox, tables, worker
from dejavox_streams.checkpoint import Record
from dejavox_streams.faust_patches import correctness, speed
from dejavox_streams.faust_patches.correctness import App, Consumer, ConsumerThread
from dejavox_streams.health import Health
from dejavox_streams.inputs import Batch
from dejavox_streams.outbox import Outbox
from dejavox_streams.tables import PartitionedStore, RocksTable

GROUP = bytes(GROUP_BYTES)
# A store must have these two because it is a Mapping. They replace nothing of Faust's.
STUBS = {(PartitionedStore, "__iter__"), (PartitionedStore, "__len__")}


class Exited(BaseException):
    """Raised in place of ending the process. Like the real thing, it passes Faust's handlers."""


@pytest.fixture(autouse=True)
def _stay_in_this_process(monkeypatch, tmp_path):
    def exit_or_restart(error):
        raise Exited(error)

    for module in (inputs, outbox, tables, worker):
        monkeypatch.setattr(module, "exit_or_restart", exit_or_restart)
    monkeypatch.chdir(tmp_path)


async def let_tasks_run():
    """Nothing here waits for a thread or a clock, so a few turns of the loop are enough."""
    for _ in range(200):
        await asyncio.sleep(0)


async def until(condition, step=let_tasks_run):
    """The time limit only keeps a failure from hanging."""
    async with asyncio.timeout(90):
        while not condition():
            await step()


class FakeClient:
    """What a rebalance needs of aiokafka's consumer."""

    def __init__(self):
        self.partitions, self.commits = set(), {}
        self.answering = asyncio.Event()
        self.answering.set()
        self._subscription = SimpleNamespace(subscription=None)

    def assignment(self):
        return self.partitions

    async def committed(self, tp):
        await self.answering.wait()
        return self.commits.get(tp, 0)

    async def commit(self, offsets):
        self.commits |= offsets

    def highwater(self, tp):
        return 0

    async def position(self, tp):
        return 0

    def seek(self, tp, offset):
        pass

    async def stop(self):
        pass


class Rig:
    """A worker with one input and one table."""

    def __init__(self, settings):
        topology = Topology(settings.rules, AllowList(None))
        self.worker = worker.Worker(
            settings.name, settings, topology, Formatter(settings, None), Health()
        )
        self.app, self.consumer = self.worker.app, self.worker.app.consumer
        self.input, self.changelog = TP(settings.topic, 0), TP("changelog", 0)
        self.worker.input(settings.topic, stage="test")
        self.inputs, self.waiting = self.app.inputs, self.app.inputs.topics[settings.topic]
        self.folder = Path("table").absolute()
        self.folder.mkdir()
        self.store = self.worker.table(self.changelog.topic, self.folder)
        self.table, self.recovery = self.app.tables["table"], self.app.tables.recovery
        self.thread = self.consumer._thread
        self.client = self.thread._consumer = FakeClient()
        self.thread.call_thread = lambda method, *args, **options: method(*args, **options)
        self.app._fetcher = AsyncMock()
        self.app.topics.maybe_wait_for_subscriptions = AsyncMock()
        self.app.consumer_generation_id = 0
        self._fetches, self.fetching, self.applying = asyncio.Queue(), None, None

    async def connect(self, *partitions):
        """Use the real broker, with these partitions assigned and the inputs open."""
        # These two settings let Faust's own client connect, where a scenario is left with that.
        self.app.transport.url = [URL(f"kafka://{self.worker.settings.broker}")]
        self.app.conf.broker_session_timeout = 10
        self.client = self.thread._consumer = self.thread._create_worker_consumer(
            self.app.transport
        )
        await self.client.start()
        self.client.assign([TopicPartition(*tp) for tp in partitions])
        self.consumer.resume_partitions(partitions)
        self.inputs.open()

    async def fetch(self):
        await self.consumer._getmany(self.consumer._active_partitions, 0.1)

    async def fetch_up_to(self, offset):
        """Returns the input's batches."""
        state = dict(self.thread.partition_states())[self.input]
        await until(lambda: state.has_valid_position and state.position == offset, self.fetch)
        with self.waiting.take() as batches:
            return batches

    async def revoke(self):
        self.app.on_rebalance_start()
        await self.consumer.on_partitions_revoked(self.consumer.assignment())

    async def assign(self, *partitions):
        self.client.partitions = set(partitions)
        self.app.assignor.assigned_actives = lambda: set(partitions)
        self.app.consumer_generation_id += 1
        await self.consumer.on_partitions_assigned(set(partitions), self.app.consumer_generation_id)
        self.recovery.signal_recovery_start.clear()

    async def rebalance(self):
        await self.revoke()
        await self.assign(self.input, self.changelog)

    async def end_recovery(self):
        await self.recovery.on_recovery_completed(self.app.consumer_generation_id)

    def changelog_batch(self, offset, value=None):
        """The record at each offset writes a row that is named after that offset."""
        value = value or msgspec.msgpack.encode([(GROUP, b"%d" % offset, b"row", 0)])
        record = ConsumerRecord(*self.changelog, offset, now_ms(), 0, None, value, None, 0, 0, ())
        return Batch(self.changelog, [record], offset + 1)

    async def begin_recovery(self, batches):
        """Run Faust's own tasks that fetch and apply a changelog, as its recovery would."""
        self.recovery._set_recovery_started()
        self.recovery.flush_buffers()
        self.recovery.active_highwaters[self.changelog] = batches[-1].next_offset - 1
        await self.consumer.seek_wait({self.changelog: batches[0].next_offset - 1})
        self.consumer.resume_partitions({self.changelog})
        self.app.flow_control.resume()
        self.consumer.resume_flow()
        self._fetches.put_nowait({self.changelog: batches})
        if not self.applying:
            self.consumer._getmany = lambda **_: self._fetches.get()
            self.applying = asyncio.create_task(self.recovery._slurp_changelogs(self.recovery))
            self.fetching = asyncio.create_task(self.consumer._drain_messages(self.consumer))

    def rows(self):
        return sorted(self.store.partition(0).table.rows(GROUP))


@asynccontextmanager
async def new_rig(deployment=None):
    settings = Settings(name="test", topic="queries")
    if deployment:
        deployment.create_queries_topic(1)
        address, name, topic = deployment.broker.address, deployment.name, deployment.topic
        settings = Settings(broker=address, name=name, topic=topic)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "new_producer", lambda _: AsyncMock())
        rig = Rig(settings)
    try:
        await rig.app.tables._update_channels()
        yield rig
    finally:
        await rig.client.stop()
        await rig.table.stop()
        rig.store.close()


class Scenario(NamedTuple):
    owner: type
    method: str
    symptom: str
    """The message of the assertion that fails without the patch."""
    play: Callable
    remove: Callable | None
    """Takes the patch out, where deleting the method would take out more than the patch."""

    def __str__(self):
        return f"{self.owner.__name__}.{self.method}"

    def run(self, request):
        """The broker is started only for a scenario that has a parameter called `deployment`."""
        wanted = inspect.signature(self.play).parameters
        fixtures = [request.getfixturevalue("deployment")] if "deployment" in wanted else []

        async def play():
            async with new_rig(*fixtures) as rig:
                await self.play(rig, *fixtures)

        asyncio.run(play() if "rig" in wanted else self.play())


SCENARIOS = []


def scenario(owner, method, symptom, remove=None):
    def register(play):
        SCENARIOS.append(Scenario(owner, method, symptom, play, remove))
        return play

    return register


def in_a_transaction(deployment, value, *, commit):
    """It takes up two offsets: one for the record, and one for the marker."""
    producer = Producer(deployment.client | {"transactional.id": deployment.name})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(deployment.topic, value, partition=0)
    producer.flush(60)
    (producer.commit_transaction if commit else producer.abort_transaction)(60)


@scenario(App, "_create_directories", "a folder was made")
async def starting_leaves_the_working_directory_alone(rig):
    await rig.app.on_first_start()
    assert list(Path.cwd().iterdir()) == [rig.folder], "a folder was made"


@scenario(App, "_new_transport", "the consumer is Faust's own")
async def the_app_has_the_patched_consumer():
    app = App("test", Settings(), inputs.Inputs(), before_revoking=AsyncMock())
    assert isinstance(app.consumer, Consumer), "the consumer is Faust's own"


@scenario(Consumer, "_new_consumer_thread", "the thread is Faust's own")
async def the_consumer_has_the_patched_thread(rig):
    assert isinstance(rig.thread, ConsumerThread), "the thread is Faust's own"


@scenario(App, "on_rebalance_end", "the inputs stay closed")
async def inputs_open_only_once_they_are_sought(rig):
    await rig.rebalance()
    rig.client.answering.clear()
    recovering = asyncio.create_task(rig.end_recovery())
    await let_tasks_run()
    assert rig.input in rig.consumer._active_partitions  # Faust has resumed it already.
    assert rig.input not in correctness._Readable(rig.consumer)
    rig.client.answering.set()
    await recovering
    assert rig.input in correctness._Readable(rig.consumer), "the inputs stay closed"


# These two patches are the two halves of one guard, which opens nothing if either is missing.
@scenario(Consumer, "on_partitions_assigned", "the inputs stay closed")
@scenario(Consumer, "perform_seek", "the inputs stay closed")
async def a_recovery_that_a_rebalance_overtakes_opens_nothing(rig):
    await rig.rebalance()
    rig.client.answering.clear()
    overtaken = asyncio.create_task(rig.end_recovery())
    await let_tasks_run()
    await rig.revoke()

    # The old recovery ends while Faust is still preparing the tables for the new assignment.
    async def finish_the_old_recovery():
        rig.client.answering.set()
        await overtaken

    rig.app.topics.maybe_wait_for_subscriptions = finish_the_old_recovery
    await rig.assign(rig.input, rig.changelog)
    assert not rig.app.rebalancing  # Faust believes that the rebalance is over.
    assert not rig.inputs.is_open
    await rig.end_recovery()
    assert rig.inputs.is_open, "the inputs stay closed"


@scenario(Consumer, "on_partitions_revoked", "the work in hand was not committed")
async def a_rebalance_waits_for_the_work_in_hand(rig):
    await rig.rebalance()
    await rig.end_recovery()
    rig.waiting.add(Batch(rig.input, [], 7))
    with rig.waiting.take():
        rig.waiting.add(Batch(rig.input, [], 9))
        revoking = asyncio.create_task(rig.revoke())
        await let_tasks_run()
    await revoking
    assert rig.client.commits == {rig.input: 7}, "the work in hand was not committed"
    assert not rig.inputs.finished
    with rig.waiting.take() as batches:
        assert not batches


@scenario(Consumer, "_getmany", "a paused partition was read")
async def nothing_is_read_while_every_partition_is_paused(rig, deployment):
    deployment.send([b"query"], partitions=1)
    await rig.connect(rig.input)
    await until(lambda: rig.input in rig.client._fetcher._records)
    rig.consumer.pause_partitions({rig.input})
    await rig.fetch()
    assert await rig.client.position(rig.input) == 0, "a paused partition was read"
    rig.consumer.resume_partitions({rig.input})
    assert [r.value for batch in await rig.fetch_up_to(1) for r in batch.records] == [b"query"]


@scenario(ConsumerThread, "_create_worker_consumer", "an aborted record was read")
async def aborted_records_are_not_read(rig, deployment):
    in_a_transaction(deployment, b"aborted", commit=False)
    in_a_transaction(deployment, b"committed", commit=True)
    await rig.connect(rig.input)
    values = [record.value for batch in await rig.fetch_up_to(4) for record in batch.records]
    assert values == [b"committed"], "an aborted record was read"


@scenario(ConsumerThread, "_fetch_records", "the commit would stop short of the end")
async def the_offset_moves_past_transaction_markers(rig, deployment):
    in_a_transaction(deployment, b"aborted", commit=False)
    await rig.connect(rig.input)
    await rig.fetch_up_to(2)
    assert rig.inputs.finished == {rig.input: 2}, "the commit would stop short of the end"


@scenario(ConsumerThread, "seek_to_committed", "it starts outside the window")
async def a_new_group_starts_one_window_back(rig, deployment):
    window_ms = rig.worker.settings.rules.window_ms
    deployment.send([b"too old"], partitions=1, timestamp=now_ms() - 2 * window_ms)
    deployment.send([b"in the window"], partitions=1, timestamp=now_ms() - window_ms // 2)
    await rig.connect(rig.input)
    await rig.consumer.perform_seek()
    assert await rig.client.position(rig.input) == 1, "it starts outside the window"


@scenario(ConsumerThread, "verify_event_path", "Faust's check raised")
async def an_offset_reset_does_not_crash_the_worker(rig, deployment):
    deployment.send([b"query"], partitions=1)
    await rig.connect(rig.input)
    await rig.fetch_up_to(1)
    rig.thread.time_started = 0
    # aiokafka does this when the broker says that the position is out of range.
    dict(rig.thread.partition_states())[rig.input].await_reset(-2)
    try:
        rig.consumer.verify_event_path(0, rig.input)
    except AssertionError as error:
        raise AssertionError("Faust's check raised") from error


@scenario(RocksTable, "_new_store", "the rows are not in RocksDB")
async def recovery_fills_our_store(rig):
    assert rig.table.data is rig.store, "the rows are not in RocksDB"
    await rig.rebalance()
    await rig.begin_recovery([rig.changelog_batch(offset) for offset in range(3)])
    await let_tasks_run()
    assert rig.rows() == [b"0", b"1", b"2"]


@scenario(PartitionedStore, "persisted_offset", "recovery does not go on from the disk")
async def recovery_goes_on_from_the_last_record_on_disk(rig):
    await rig.table.on_rebalance({rig.changelog}, set(), {rig.changelog})
    rig.store.partition(0).restore([], last_offset=41)
    rig.store.close()
    await rig.table.on_rebalance({rig.changelog}, set(), {rig.changelog})
    with suppress(NotImplementedError):
        rig.recovery.add_active(rig.table, rig.changelog)
    offsets = rig.recovery.active_offsets
    assert offsets == {rig.changelog: 41}, "recovery does not go on from the disk"


def _let_the_error_reach_faust(monkeypatch):
    def raise_again(error):
        raise error

    monkeypatch.setattr(tables, "exit_or_restart", raise_again)


@scenario(PartitionedStore, "apply_changelog_batch", "it went on", _let_the_error_reach_faust)
async def a_changelog_record_that_cannot_be_applied_stops_the_worker(rig):
    await rig.rebalance()
    await rig.begin_recovery([rig.changelog_batch(0, b"damaged"), rig.changelog_batch(1)])
    await let_tasks_run()
    assert rig.applying.done(), "it went on"
    assert isinstance(rig.applying.exception(), Exited)


@scenario(PartitionedStore, "on_rebalance", "the folders are not the assignment")
async def the_disk_holds_the_assigned_partitions_and_no_others(rig):
    for left_behind in ("5", "6.gone"):
        (rig.folder / left_behind).mkdir()
    for numbers in ([0, 1], [1, 2]):
        await rig.table.on_rebalance({TP(rig.changelog.topic, n) for n in numbers}, set(), set())
        folders = sorted(path.name for path in rig.folder.iterdir())
        assert folders == list(map(str, numbers)), "the folders are not the assignment"
        assert sorted(tp.partition for tp in rig.store.partitions) == numbers


@pytest.mark.parametrize("case", SCENARIOS, ids=str)
def test_the_scenario_passes_with_its_patch(case, request):
    case.run(request)


@pytest.mark.parametrize("case", SCENARIOS, ids=str)
def test_the_scenario_fails_without_its_patch(case, request, monkeypatch):
    if case.remove:
        case.remove(monkeypatch)
    else:
        monkeypatch.delattr(case.owner, case.method)
    with pytest.raises(AssertionError, match=f"^{case.symptom}"):
        case.run(request)


def overrides(*modules):
    return {
        (getattr(module, owner.name), method.name)
        for module in modules
        for owner in ast.parse(inspect.getsource(module)).body
        if isinstance(owner, ast.ClassDef)
        for method in owner.body
        if "override" in map(ast.unparse, getattr(method, "decorator_list", ()))
    }


def is_in_faust(owner, method):
    bases = [base for base in owner.__mro__ if base.__module__.startswith("faust.")]
    return any(method in vars(base) for base in bases)


def test_every_correctness_patch_has_a_scenario():
    assert overrides(correctness, tables) - STUBS == {(s.owner, s.method) for s in SCENARIOS}


def test_every_patch_overrides_a_method_that_faust_has():
    """If Faust renamed one, its patch would be switched off in silence."""
    patches = overrides(correctness, speed, tables) - STUBS
    assert [patch for patch in patches if not is_in_faust(*patch)] == []


def test_no_method_overrides_faust_unmarked():
    marked = overrides(correctness, speed, tables)
    unmarked = [
        (owner, name)
        for owner in {owner for owner, _ in marked}
        for name, method in vars(owner).items()
        if inspect.isfunction(method) and method.__name__ == name != "__init__"
        if is_in_faust(owner, name) and (owner, name) not in marked
    ]
    assert unmarked == []


@pytest.mark.parametrize("keeps_the_partition", [True, False])
@pytest.mark.parametrize("turns", range(2, 14))
def test_a_rebalance_at_any_moment_of_a_recovery_does_no_harm(turns, keeps_the_partition):
    """A rebalance clears Faust's queue of changelog events, but not an event that has left it."""

    async def play():
        async with new_rig() as rig:
            await rig.rebalance()
            batches = [rig.changelog_batch(offset) for offset in range(8)]
            await rig.begin_recovery(batches)
            for _ in range(turns):
                await asyncio.sleep(0)
            if not keeps_the_partition:
                await rig.revoke()
                await let_tasks_run()
                await rig.assign(rig.input)
                rig.recovery.flush_buffers()
            await rig.revoke()
            await let_tasks_run()
            await rig.assign(rig.input, rig.changelog)
            await rig.begin_recovery(batches[rig.recovery.active_offsets[rig.changelog] or 0 :])
            await let_tasks_run()
            assert rig.rows() == [b"%d" % offset for offset in range(8)]

    asyncio.run(play())


def test_an_agent_that_raises_stops_the_worker_and_finishes_nothing():
    async def play():
        async with new_rig() as rig:
            rig.inputs.open()
            rig.waiting.add(Batch(rig.input, [], 7))
            with pytest.raises(Exited, match="a bug"), rig.waiting.take():
                raise ValueError("a bug")
            assert not rig.inputs.finished

    asyncio.run(play())


def test_drain_waits_for_a_send_that_the_producer_has_not_taken():
    async def play():
        has_room, delivery = asyncio.Event(), asyncio.get_running_loop().create_future()

        async def send_when_there_is_room(*record):
            await has_room.wait()
            return delivery

        box = Outbox(SimpleNamespace(send=send_when_there_is_room))
        sending = asyncio.create_task(box.send([Record("alerts", b"alert")]))
        draining = asyncio.create_task(box.drain())
        for step in (has_room.set, lambda: delivery.set_result(SimpleNamespace(offset=3))):
            await let_tasks_run()
            assert not draining.done()
            step()
        await draining
        assert await (await sending) == [3]

    asyncio.run(play())


def test_a_recovery_that_ends_while_the_worker_stops_starts_no_agent():
    async def play():
        async with new_rig() as rig:
            await rig.rebalance()
            rig.app.start, rig.app.stop = AsyncMock(), rig.end_recovery
            stop = asyncio.Event()
            stop.set()
            await rig.worker.run(stop)
            assert not rig.app.rebalancing
            assert not rig.inputs.is_open

    asyncio.run(play())


@pytest.mark.parametrize(("told_to_stop", "starts"), [(False, 2), (True, 1)])
def test_a_passing_failure_restarts_a_worker_unless_it_was_told_to_stop(told_to_stop, starts):
    program = f"""
import os
from dejavox_streams import exits
print("started", flush=True)
if not os.path.exists("failed"):
    open("failed", "w").close()
    if {told_to_stop}:
        exits.exit_within(600)
    exits.exit_or_restart(exits.Interrupted("a rebalance defeated the last checkpoint"))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert ended.stdout.count(b"started") == starts
