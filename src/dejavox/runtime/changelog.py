"""A partition's changelog, in which each record is one batch of writes.

    <offset, 8 bytes> <the batch, sealed>

A record names the offset at which its writer expects it to land, and counts only there. That is
the fence: a worker that the group has dropped does not know where its successor has got to, so
whatever it still writes lands in the wrong place, and every reader passes over it.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from dejavox.rules import Rules
from dejavox.runtime.topology import Place
from dejavox.state.deployment import History
from dejavox.state.seal import NotAuthentic
from dejavox.state.table import Batch, Table
from dejavox_schemas.internal import FORMAT

_OFFSET_BYTES = 8
_batch_decoder = msgspec.msgpack.Decoder(Batch)


class Fenced(Exception):
    """Another worker has written to the changelog, so this one's state is not the latest."""

    retriable = True


class Stored(NamedTuple):
    """A record as the broker returns it."""

    offset: int
    value: bytes
    timestamp: int


class Changelog:
    def __init__(self, table: Table, place: Place, history: History, rules: Rules) -> None:
        self._table, self._place, self._history = table, place, history
        self._name = f"{place.stream} changelog"
        self._rules = rules

    @property
    def next_offset(self) -> int:
        """The offset of the first record that the store has not had."""
        offset = self._table.store.offset
        return 0 if offset is None else offset + 1

    def records_to_write(self) -> list[bytes]:
        """Seal the table's uncommitted writes as records, each covering whole messages."""
        self._table.close_batch()
        batches, seal = self._table.closed_batches(), self._history.seal.seal
        return [
            offset.to_bytes(_OFFSET_BYTES) + seal(msgspec.msgpack.encode(b), self._context(offset))
            for offset, b in enumerate(batches, self.next_offset if batches else 0)
        ]

    def commit(self, offsets: Iterable[int]) -> None:
        """Commit the records from `records_to_write`, which the broker has at these offsets."""
        for offset in offsets:
            if offset != self.next_offset:
                raise Fenced(f"Another worker wrote to {self._name} {self._place.partition}")
            self._table.commit(offset)

    def restore(self, record: Stored) -> Literal["unauthentic", "fenced"] | None:
        """Apply a record that was read back, or else say why it is passed over."""
        offset, value, _ = record
        expected = int.from_bytes(value[:_OFFSET_BYTES])
        try:
            batch = self._history.seal.open(value[_OFFSET_BYTES:], self._context(expected))
        except NotAuthentic:
            from dejavox.runtime import migrations  # An earlier release may have written it.

            return migrations.restore(self._table, self._place, self._history, self._rules, record)
        if expected != offset:
            return "fenced"
        self._table.restore(_batch_decoder.decode(batch), offset)
        return None

    def restored_to(self, end_offset: int) -> None:
        """Note that every record before that offset has been read, or has left the changelog."""
        if end_offset > self.next_offset:
            self._table.commit_all(end_offset - 1)

    def _context(self, offset: int) -> bytes:
        return f"{self._name} {self._place.partition} {offset} format {FORMAT}".encode()
