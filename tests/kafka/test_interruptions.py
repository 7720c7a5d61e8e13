"""A worker loses nothing when a rebalance, a failure or a stop interrupts its work."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from dejavox_streams.worker.checkpoint import ProducerRecord
from dejavox_streams.worker.outbox import Outbox
from tests.kafka.rig import Exited, batch, let_tasks_run, new_rig
from tests.kafka.rig import stay_in_this_process as stay_in_this_process


def test_an_agent_that_raises_stops_the_worker_and_finishes_nothing():
    async def play():
        async with new_rig() as rig:
            rig.inputs.open({rig.input: 0})
            rig.waiting.add(batch(rig.input, 0))

            @rig.worker.agent("other-topic", stage="faulty", records=1)
            async def faulty(slices):
                async for work in slices:
                    work.done = 1
                    raise ValueError("a bug")

            async def events():
                yield rig.waiting

            with pytest.raises(Exited, match="a bug"):
                await rig.worker.app.agents["faulty"].fun(events())
            assert rig.inputs.finished == {rig.input: 0}

    asyncio.run(play())


def test_drain_waits_for_a_send_that_the_producer_has_not_taken():
    async def play():
        has_room, delivery = asyncio.Event(), asyncio.get_running_loop().create_future()

        async def send_when_there_is_room(*record):
            await has_room.wait()
            return delivery

        box = Outbox(SimpleNamespace(send=send_when_there_is_room))
        sending = asyncio.create_task(box.send([ProducerRecord("alerts", b"alert")]))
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
from dejavox_streams.worker import exits
print("started", flush=True)
if not os.path.exists("failed"):
    open("failed", "w").close()
    if {told_to_stop}:
        exits.exit_within(600)
    exits.exit_or_restart(exits.Interrupted("a rebalance defeated the last checkpoint"))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert ended.stdout.count(b"started") == starts
