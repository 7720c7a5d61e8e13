"""A stage's state, with its writes held back until its outputs are safe.

A stage reads and writes a `Table`. The runner then (1) delivers the stage's outputs, (2) on Kafka,
puts the sealed writes in the changelog, and (3) commits them to the store. So the store never
knows of an alert that was not sent, or of a row that the changelog lacks.
"""

from collections import deque
from typing import Protocol

GROUP_BYTES = 12

Write = tuple[bytes, bytes, bytes | None, int]
"""A group, a slot in it, the value or None to delete, and when the row expires (epoch ms)."""


class Store(Protocol):
    """Rows by group and slot. A group is `GROUP_BYTES` long, and is cheap to read whole."""

    def get(self, group: bytes, slot: bytes) -> bytes | None: ...

    def rows(self, group: bytes) -> dict[bytes, bytes]:
        """A new dict of every slot in the group."""

    def apply(self, writes: list[Write], offset: int | None = None) -> None:
        """Apply all or none, along with the changelog offset that they came from."""

    def sweep(self, now_ms: int, limit: int) -> int:
        """Delete expired rows, looking at no more than `limit`. Returns how many it looked at."""


class _Batch:
    def __init__(self) -> None:
        self.groups: dict[bytes, dict[bytes, tuple[bytes | None, int]]] = {}
        self.size = 0

    def writes(self) -> list[Write]:
        return [
            (group, slot, value, expires_ms)
            for group, slots in self.groups.items()
            for slot, (value, expires_ms) in slots.items()
        ]


class Table:
    """Reads see every write. A row expires `keep_ms` after it was last written."""

    def __init__(self, store: Store, keep_ms: int) -> None:
        self.store = store
        self.now_ms = 0
        """The time of the record in hand. The runner sets it."""
        self._keep_ms = keep_ms
        self._batches = deque([_Batch()])  # The last is open, and the rest are sealed.

    def get(self, group: bytes, slot: bytes) -> bytes | None:
        for batch in reversed(self._batches):
            if slot in (slots := batch.groups.get(group, {})):
                return slots[slot][0]
        return self.store.get(group, slot)

    def rows(self, group: bytes) -> dict[bytes, bytes]:
        rows = self.store.rows(group)
        for batch in self._batches:
            for slot, (value, _) in batch.groups.get(group, {}).items():
                if value is None:
                    rows.pop(slot, None)
                else:
                    rows[slot] = value
        return rows

    def put(self, group: bytes, slot: bytes, value: bytes | None) -> None:
        """A value of None deletes the row."""
        batch = self._batches[-1]
        slots = batch.groups.setdefault(group, {})
        replaced = slots.get(slot)
        batch.size += len(value or b"") + (-len(replaced[0] or b"") if replaced else 48)
        slots[slot] = (value, self.now_ms + self._keep_ms)

    def seal(self, over_bytes: int = 0) -> list[Write]:
        """Close the open batch, if it is that large. Call it only between a stage's steps."""
        batch = self._batches[-1]
        if batch.size <= over_bytes:
            return []
        self._batches.append(_Batch())
        return batch.writes()

    def commit(self, offset: int | None = None) -> None:
        """Move the oldest sealed batch to the store."""
        assert len(self._batches) > 1
        self.store.apply(self._batches.popleft().writes(), offset)
