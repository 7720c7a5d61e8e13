"""Each of the patches that correctness depends on has a scenario, which fails without that patch.

A scenario works on a real `Worker` that has not been started. It takes the steps that Faust's tasks
and its consumer thread would take, one at a time on one event loop, so that a race has one outcome.
"""

import ast
import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import AsyncMock

import pytest
from confluent_kafka import Producer
from faust.types import TP

from dejavox.ingest.files import now_ms
from dejavox.settings import Settings
from dejavox_streams import inputs, tables
from dejavox_streams.faust_patches import correctness, speed
from dejavox_streams.faust_patches.correctness import App, Consumer, ConsumerThread
from dejavox_streams.inputs import Batch
from dejavox_streams.tables import PartitionedStore, RocksTable
from tests.kafka.rig import Exited, let_tasks_run, new_rig, until
from tests.kafka.rig import stay_in_this_process as stay_in_this_process

# A store must have these two because it is a Mapping. They replace nothing of Faust's.
STUBS = {(PartitionedStore, "__iter__"), (PartitionedStore, "__len__")}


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
