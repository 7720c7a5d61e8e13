"""Joins matches into campaigns, and publishes findings, verdicts and the heartbeat."""

import asyncio
from pathlib import Path

from faust.types import StreamT

from dejavox.alerts.heartbeat import Heartbeat
from dejavox.runtime.topology import Stream
from dejavox.stages.outputs import Output
from dejavox_schemas.internal import Tick
from dejavox_streams import metrics, records
from dejavox_streams.inputs import Waiting
from dejavox_streams.worker import Worker


def attach(worker: Worker, folder: Path) -> None:
    campaigns = worker.table(worker.topics.campaigns, folder)
    heartbeat, allow_list = Heartbeat(worker.settings), worker.topology.allow_list

    @worker.app.agent(worker.input(worker.topics.matches, stage="campaign"))
    async def campaign(stream: StreamT[Waiting]) -> None:
        async for waiting in stream:
            with waiting.take() as batches:
                outputs: list[Output] = []
                want_a_tick: set[int] = set()
                for number, messages, time_ms in records.messages(batches):
                    results = campaigns.partition(number).process(Stream.MATCHES, messages, time_ms)
                    outputs += results
                    if Tick() in results:
                        want_a_tick.add(number)
                    if number == 0 and isinstance(messages[0], Tick):
                        outputs += heartbeat.beat(messages[0], time_ms)
                await worker.send(outputs)
                await worker.send_ticks(Stream.MATCHES, want_a_tick)

    @worker.on_tick
    async def tick() -> None:
        partitions = campaigns.partitions.values()
        metrics.OPEN_FINDINGS.set(sum(each.campaigns.open_findings for each in partitions))
        await asyncio.to_thread(allow_list.refresh)
        for entry in allow_list.entries:
            metrics.ALLOWED.labels(entry.name)  # An entry that is never used shows, at zero.
        await worker.send_ticks(Stream.MATCHES)
