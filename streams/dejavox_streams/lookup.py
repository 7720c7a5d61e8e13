"""Reads back a finding's alerts and its members' records, while the topics still have them."""

from collections.abc import Collection

from aiokafka import TopicPartition

from dejavox.ingest.records import Record
from dejavox.settings import Settings
from dejavox_schemas.internal import Position
from dejavox_streams import connection
from dejavox_streams.records import to_record
from dejavox_streams.topics import Topics


async def alerts_mentioning(settings: Settings, text: str) -> list[bytes]:
    async with connection.reader(settings, Topics(settings).alerts) as consumer:
        values = (record.value or b"" async for record in connection.until_end(consumer))
        return [value async for value in values if text.encode() in value]


async def records_at(settings: Settings, positions: Collection[Position]) -> list[Record]:
    """Leaves out those that have been deleted or compacted away."""
    found = []
    async with connection.admin(settings) as admin:
        topics = {p.topic for p in positions} & (await connection.partition_counts(admin)).keys()
    if not topics:
        return []
    async with connection.reader(settings, *topics) as consumer:
        partitions = list(consumer.assignment())
        starts = await consumer.beginning_offsets(partitions)
        ends = await consumer.end_offsets(partitions)
        for position in positions:
            tp = TopicPartition(position.topic, position.partition)
            if tp not in starts or not starts[tp] <= position.offset < ends[tp]:
                continue
            consumer.pause(*partitions)
            consumer.resume(tp)
            consumer.seek(tp, position.offset)
            record = await anext(connection.until_end(consumer, tp), None)
            if record and record.offset == position.offset:
                found.append(to_record(record))
    return found
