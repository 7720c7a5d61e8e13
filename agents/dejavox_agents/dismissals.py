"""Passes analysts' dismissals on to the campaign stage, whose own topic they may not write to."""

import logging
from collections.abc import AsyncIterator

import msgspec
from aiokafka import ConsumerRecord

from dejavox_schemas.internal import Dismiss
from dejavox_schemas.public import Dismissal
from dejavox_streams.worker.inputs import Slice
from dejavox_streams.worker.worker import Worker

log = logging.getLogger("dejavox")


def attach(worker: Worker) -> None:
    @worker.agent(worker.topics.dismissals, stage="dismissals", records=64)
    async def dismissals(stream: AsyncIterator[Slice]) -> None:
        async for records in stream:
            await worker.send([*filter(None, map(_parse, records.until_time_is_up()))])


def _parse(record: ConsumerRecord) -> Dismiss | None:
    try:
        request = msgspec.json.decode(record.value or b"", type=Dismissal)
    except (ValueError, RecursionError):
        log.warning("%s:%d is no dismissal.", record.topic, record.offset)
        return None
    return Dismiss(request.uid, request.reason, request.by)
