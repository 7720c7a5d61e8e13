"""What holds a table's committed rows."""

from collections.abc import Callable
from typing import NoReturn, Protocol

GROUP_BYTES = 12

Write = tuple[bytes, bytes | None]
"""A row's key, which is a group and then a slot in it, and its value or None to delete it."""

Pinned = Callable[[bytes], bool]
"""Given a row's key, whether that row must stay although it has expired."""


class Store(Protocol):
    """Rows by key. The keys that begin with one group are cheap to read together."""

    @property
    def offset(self) -> int | None:
        """The offset of the last changelog record that was applied."""

    def get(self, key: bytes) -> bytes | None: ...

    def rows(self, group: bytes) -> dict[bytes, bytes]:
        """A new dict of every row in the group, by its key."""

    def apply(self, writes: list[Write], expires_ms: int, offset: int | None = None) -> None:
        """Apply all or none, along with the changelog offset that they came from."""

    def set_keep(self, keep_ms: int) -> None:
        """From now on every row, stored or new, expires this long after it was written."""

    def sweep(self, now_ms: int, limit: int, pinned: Pinned) -> tuple[list[bytes], bool]:
        """Delete about `limit` expired rows. Returns their keys, and whether more may be left.

        A pinned row stays until it is written again or deleted.
        """

    def purge(self, now_ms: int, every_ms: int) -> None:
        """That often, make sure that deleted rows are no longer in any file."""

    def fail(self, cause: object) -> NoReturn:
        """Raise the error that says that this store is damaged."""
