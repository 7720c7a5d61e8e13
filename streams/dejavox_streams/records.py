"""Kafka's records, as the stages take them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiokafka import ConsumerRecord

from dejavox.alerts.terms import json_line
from dejavox.ingest.files import now_ms
from dejavox.ingest.records import Record
from dejavox_schemas import internal
from dejavox_schemas.internal import Message, Position
from dejavox_schemas.public import DeadLetter

if TYPE_CHECKING:
    from dejavox_streams.delivery import Batch


def to_record(record: ConsumerRecord) -> Record:
    """The producer chose the timestamp, so one that is absent or in the future means now."""
    now = now_ms()
    received_ms = record.timestamp if 0 < (record.timestamp or 0) < now else now
    position = Position(record.topic, record.partition, record.offset)
    return Record(record.value or b"", position, received_ms, record.key, dict(record.headers))


def queries(batches: "list[Batch]") -> list[Record]:
    """Tombstones are left out."""
    return [to_record(r) for batch in batches for r in batch.records if r.value is not None]


def dead_letter(position: Position, reason: str | None) -> bytes:
    return json_line(
        DeadLetter(position.topic, position.partition or 0, position.offset, reason or "")
    )


def messages(batches: "list[Batch]") -> Iterator[tuple[int, int, Message]]:
    """Each with its partition, and its record's timestamp as the time, which a replay keeps."""
    for batch in batches:
        for record in batch.records:
            for message in internal.unpack(record.value):
                yield record.partition, record.timestamp, message
