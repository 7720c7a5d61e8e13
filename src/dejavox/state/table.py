"""A stage's state, with its writes held back until its outputs are safe.

A stage reads and writes a `Table`. Its writes collect in batches, which reach the store only when
the runtime commits them. So the store never knows of an alert that could still be lost, or of a
row that the changelog lacks.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

GROUP_BYTES = 12

Write = tuple[bytes, bytes, bytes | None, int]
"""A group, a slot in it, the value or None to delete, and when the row expires (epoch ms)."""

Pinned = Callable[["Store", bytes, bytes], bool]
"""Given a store, a group and a slot, whether that row must stay although it has expired."""


class Store(Protocol):
    """Rows by group and slot. A group is `GROUP_BYTES` long, and is cheap to read whole."""

    def get(self, group: bytes, slot: bytes) -> bytes | None: ...

    def rows(self, group: bytes) -> dict[bytes, bytes]:
        """A new dict of every slot in the group."""

    def apply(self, writes: list[Write], offset: int | None = None) -> None:
        """Apply all or none, along with the changelog offset that they came from."""

    def set_keep(self, keep_ms: int, now_ms: int) -> None:
        """From now on every row, stored or new, expires this long after it was written."""

    def sweep(self, now_ms: int, limit: int, pinned: Pinned) -> int:
        """Delete expired rows, looking at no more than `limit`. Returns how many it looked at.

        A pinned row stays until it is written again or deleted.
        """

    def purge(self, now_ms: int, every_ms: int) -> None:
        """That often, make sure that deleted rows are no longer in any file."""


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
        """The time that writes are stamped with. The runtime sets it."""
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

    def seal(self, over_bytes: int = 0) -> None:
        """Close the open batch, if it is that large. Call it only between a stage's messages."""
        if self._batches[-1].size > over_bytes:
            self._batches.append(_Batch())

    def sealed(self) -> list[list[Write]]:
        """The batches that are waiting to be committed, oldest first."""
        return [batch.writes() for batch in self._batches][:-1]

    def commit(self, offset: int) -> None:
        """Move the oldest sealed batch to the store, now that the changelog has it at `offset`."""
        assert len(self._batches) > 1
        self.store.apply(self._batches.popleft().writes(), offset)

    def commit_all(self) -> None:
        """Move every write to the store in one step. This is for a table with no changelog."""
        if writes := [write for batch in self._batches for write in batch.writes()]:
            self.store.apply(writes)
            self._batches = deque([_Batch()])
