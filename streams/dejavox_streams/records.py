"""Kafka's records, as the stages take them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiokafka import ConsumerRecord

from dejavox.ingest.files import now_ms
from dejavox.ingest.records import Record
from dejavox_schemas import internal
from dejavox_schemas.internal import Message, Position

if TYPE_CHECKING:
    from dejavox_streams.inputs import Batch


def to_record(record: ConsumerRecord) -> Record:
    """The producer chose the timestamp, so one that is absent or in the future means now."""
    now = now_ms()
    received_ms = record.timestamp if 0 < (record.timestamp or 0) < now else now
    position = Position(record.topic, record.partition, record.offset)
    return Record(record.value or b"", position, received_ms, record.key, dict(record.headers))


def queries(batches: "list[Batch]") -> list[Record]:
    """Tombstones are left out."""
    return [to_record(r) for batch in batches for r in batch.records if r.value is not None]


def messages(batches: "list[Batch]") -> Iterator[tuple[int, list[Message], int]]:
    """Each record's partition, its messages, and its timestamp."""
    for batch in batches:
        for record in batch.records:
            yield record.partition, internal.unpack(record.value), record.timestamp
