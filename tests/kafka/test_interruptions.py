"""A worker loses nothing when a rebalance, a failure or a stop interrupts its work."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from dejavox_streams.checkpoint import Record
from dejavox_streams.inputs import Batch
from dejavox_streams.outbox import Outbox
from tests.kafka.rig import Exited, let_tasks_run, new_rig
from tests.kafka.rig import stay_in_this_process as stay_in_this_process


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
