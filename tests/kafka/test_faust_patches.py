"""Each of the patches that correctness depends on has a scenario, which fails without that patch.

A scenario works on a real `Worker` that has not been started. It takes the steps that Faust's tasks
and its consumer thread would take, one at a time on one event loop, so that a race has one outcome.
"""

import ast
import asyncio
import inspect
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest.mock import AsyncMock

import pytest
from aiokafka.consumer.fetcher import READ_COMMITTED, PartitionRecords
from aiokafka.errors import KafkaError
from aiokafka.record.memory_records import MemoryRecords
from confluent_kafka import Producer
from faust.types import TP

from dejavox.ingest.files import now_ms
from dejavox.settings import Settings
from dejavox_streams.client.aiokafka_patches import control_batches
from dejavox_streams.worker import inputs
from dejavox_streams.worker.faust_patches import correctness, speed
from dejavox_streams.worker.faust_patches.correctness import App, Consumer, ConsumerThread
from tests.kafka.rig import batch, let_tasks_run, new_rig, until
from tests.kafka.rig import stay_in_this_process as stay_in_this_process


class Scenario(NamedTuple):
    owner: type
    method: str
    symptom: str
    """The message of the assertion that fails without the patch."""
    play: Callable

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


def scenario(owner, method, symptom):
    def register(play):
        SCENARIOS.append(Scenario(owner, method, symptom, play))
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
    assert list(Path.cwd().iterdir()) == [], "a folder was made"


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
    await rig.assign(rig.input)
    assert not rig.app.rebalancing  # Faust believes that the rebalance is over.
    assert not rig.inputs.is_open
    await rig.end_recovery()
    assert rig.inputs.is_open, "the inputs stay closed"


@scenario(Consumer, "on_partitions_revoked", "the work in hand was not committed")
async def a_rebalance_waits_for_the_work_in_hand(rig):
    await rig.rebalance()
    await rig.end_recovery()
    rig.waiting.add(batch(rig.input, 6))
    with rig.waiting.take(9) as work:
        work.done = 1
        rig.waiting.add(batch(rig.input, 7))
        revoking = asyncio.create_task(rig.revoke())
        await let_tasks_run()
    await revoking
    assert rig.client.commits == {rig.input: 7}, "the work in hand was not committed"
    assert not rig.inputs.finished
    assert not await rig.waiting.has_work()


@scenario(Consumer, "_getmany", "a paused partition was read")
async def nothing_is_read_while_every_partition_is_paused(rig, deployment):
    deployment.send([b"query"], partitions=1)
    await rig.connect(rig.input)
    await until(lambda: rig.input in rig.client._fetcher._records)
    rig.consumer.pause_partitions({rig.input})
    await rig.fetch()
    assert await rig.client.position(rig.input) == 0, "a paused partition was read"
    rig.consumer.resume_partitions({rig.input})
    assert [record.value for record in await rig.fetch_up_to(1)] == [b"query"]


@scenario(ConsumerThread, "_create_worker_consumer", "an aborted record was read")
async def aborted_records_are_not_read(rig, deployment):
    in_a_transaction(deployment, b"aborted", commit=False)
    in_a_transaction(deployment, b"committed", commit=True)
    await rig.connect(rig.input)
    values = [record.value for record in await rig.fetch_up_to(4)]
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


@pytest.mark.parametrize("case", SCENARIOS, ids=str)
def test_the_scenario_passes_with_its_patch(case, request):
    case.run(request)


@pytest.mark.parametrize("case", SCENARIOS, ids=str)
def test_the_scenario_fails_without_its_patch(case, request, monkeypatch):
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
    assert overrides(correctness) == {(s.owner, s.method) for s in SCENARIOS}


def test_every_patch_overrides_a_method_that_faust_has():
    """If Faust renamed one, its patch would be switched off in silence."""
    patches = overrides(correctness, speed)
    assert [patch for patch in patches if not is_in_faust(*patch)] == []


def test_no_method_overrides_faust_unmarked():
    marked = overrides(correctness, speed)
    unmarked = [
        (owner, name)
        for owner in {owner for owner, _ in marked}
        for name, method in vars(owner).items()
        if inspect.isfunction(method) and method.__name__ == name != "__init__"
        if is_in_faust(owner, name) and (owner, name) not in marked
    ]
    assert unmarked == []


def after_an_empty_control_batch():
    """The offset that a consumer goes on from. The batch is only a header, with no record in it."""
    is_transactional_control, producer_id = 0x30, 7
    fields = (0, 2, 0, is_transactional_control, 0, 0, 0, producer_id, 0, -1, 0)
    header = struct.pack(">ibIhiqqqhii", *fields)
    records = MemoryRecords(struct.pack(">qi", 41, len(header)) + header)
    fetched = PartitionRecords(TP("t", 0), records, [], 41, None, None, False, READ_COMMITTED)
    assert list(fetched) == []
    return fetched.next_fetch_offset


def test_an_empty_control_batch_is_passed_over_but_only_with_its_patch(monkeypatch):
    assert after_an_empty_control_batch() == 42
    monkeypatch.setattr(PartitionRecords, "_contains_abort_marker", control_batches.unpatched)
    with pytest.raises(KafkaError, match="did not contain any records"):
        after_an_empty_control_batch()
