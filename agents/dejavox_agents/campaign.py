"""Joins matches into campaigns, and publishes findings, verdicts and the heartbeat."""

import asyncio

from faust.types import StreamT

from dejavox.alerts.heartbeat import Heartbeat
from dejavox.runtime.allowlist import AllowList
from dejavox.runtime.topology import Place, Stream
from dejavox.stages.outputs import Output
from dejavox_schemas.internal import Parcel, Tick
from dejavox_streams import metrics
from dejavox_streams.inputs import Waiting
from dejavox_streams.tables import Tables
from dejavox_streams.worker import Worker

_SLICE_RECORDS = 256


def attach(worker: Worker, campaigns: Tables, allow_list: AllowList) -> None:
    heartbeat, beats = Heartbeat(worker.settings), list[Output]()

    def listen_for_ticks(place: Place, parcel: Parcel) -> None:
        if place == Place(Stream.MATCHES, 0) and isinstance(tick := parcel.messages[0], Tick):
            beats.extend(heartbeat.beat(tick, parcel.sent_ms))

    worker.keep(campaigns)
    worker.on_parcel = listen_for_ticks

    @worker.app.agent(worker.input(worker.topics.matches, stage="campaign"))
    async def campaign(stream: StreamT[Waiting]) -> None:
        async for waiting in stream:
            while await waiting.has_work():
                with waiting.take(_SLICE_RECORDS) as work:
                    partitions = campaigns.partitions
                    records = ((partitions[r.partition], r) for r in work.until_time_is_up())
                    await worker.process(Stream.MATCHES, records)
                    while beats:
                        await worker.send([beats.pop(0)])

    @worker.on_tick
    async def tick() -> None:
        partitions = campaigns.partitions.values()
        metrics.OPEN_FINDINGS.set(sum(each.campaigns.open_findings for each in partitions))
        await asyncio.to_thread(allow_list.refresh)
        for entry in allow_list.entries:
            metrics.ALLOWED.labels(entry.name)  # An entry that is never used shows, at zero.
        await worker.send_ticks(Stream.MATCHES)
