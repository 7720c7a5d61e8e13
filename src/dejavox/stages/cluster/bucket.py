"""A bucket as it is stored: a row for each posting under one key."""

import itertools
from operator import attrgetter

import msgspec
from msgspec import Struct

from dejavox.features.clip import Clip
from dejavox.state.table import Table
from dejavox_schemas.internal import QueryInfo


class Row(Struct, array_like=True, frozen=True):
    number: int
    """Counts up within the bucket, in order of arrival."""
    query: QueryInfo
    features: bytes
    """As in the posting."""
    cluster: int
    """Rows with the same value have matched each other, directly or through other rows."""
    earlier_uses: int = 0
    """How many times the same audio had already been sent."""
    paired: bool = False
    """The row is a tight copy, but not an exact one, of a row that had matched nothing."""
    used_fastdtw: bool = False
    slot: int = 0
    """Where in the bucket the row is stored."""
    sketch: bytes = b""

    @property
    def clip(self) -> Clip:
        return Clip(self.features, self.sketch)


_decoder = msgspec.msgpack.Decoder(Row)


def read(table: Table, key: bytes) -> list[Row]:
    """The bucket's rows, newest first."""
    rows = [_decoder.decode(value) for value in table.rows(key).values()]
    return sorted(rows, key=attrgetter("number"), reverse=True)


def write(table: Table, key: bytes, row: Row) -> None:
    table.put(key, row.slot.to_bytes(8), msgspec.msgpack.encode(row))


def add(table: Table, key: bytes, row: Row, rows: list[Row], evicted: list[Row]) -> None:
    """Put `row` in a bucket that holds `rows`, and delete the `evicted` ones.

    Slots are used again, or a busy bucket would fill with tombstones for reads to step over.
    """
    taken = {other.slot for other in rows} - {other.slot for other in evicted}
    slot = next(slot for slot in itertools.count() if slot not in taken)
    for other in evicted:
        table.put(key, other.slot.to_bytes(8), None)
    write(table, key, msgspec.structs.replace(row, slot=slot))
