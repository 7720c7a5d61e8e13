"""Passes analysts' dismissals on to the campaign stage, whose own topic they may not write to."""

import logging

import msgspec
from faust.types import StreamT

from dejavox.stages.outputs import Output
from dejavox_schemas import internal, public
from dejavox_streams.inputs import Waiting
from dejavox_streams.worker import Worker

log = logging.getLogger("dejavox")

_SLICE_RECORDS = 64


def attach(worker: Worker) -> None:
    @worker.app.agent(worker.input(worker.topics.dismissals, stage="dismissals"))
    async def dismissals(stream: StreamT[Waiting]) -> None:
        async for waiting in stream:
            while await waiting.has_work():
                with waiting.take(_SLICE_RECORDS) as work:
                    outputs: list[Output] = []
                    for record in work.until_time_is_up():
                        try:
                            asked = msgspec.json.decode(record.value or b"", type=public.Dismissal)
                        except (ValueError, RecursionError):
                            log.warning("%s:%d is no dismissal.", record.topic, record.offset)
                        else:
                            outputs.append(internal.Dismissal(asked.uid, asked.reason, asked.by))
                    await worker.send(outputs)
