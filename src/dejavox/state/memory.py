"""The store of a run that keeps nothing."""

from collections import OrderedDict

from dejavox.state.table import Pinned, Write


class MemoryStore:
    def __init__(self) -> None:
        self._groups: dict[bytes, dict[bytes, bytes]] = {}
        self._expiries: OrderedDict[tuple[bytes, bytes], int] = OrderedDict()  # Oldest first.

    def get(self, group: bytes, slot: bytes) -> bytes | None:
        return self._groups.get(group, {}).get(slot)

    def rows(self, group: bytes) -> dict[bytes, bytes]:
        return dict(self._groups.get(group, ()))

    def apply(self, writes: list[Write], offset: int | None = None) -> None:
        for group, slot, value, expires_ms in writes:
            self._delete(group, slot)
            if value is not None:
                self._groups.setdefault(group, {})[slot] = value
                self._expiries[group, slot] = expires_ms

    def set_keep(self, keep_ms: int, now_ms: int) -> None:
        """This store ends with its process, so it holds no rows from under another window."""

    def sweep(self, now_ms: int, limit: int, pinned: Pinned) -> int:
        swept = 0
        while self._expiries and swept < limit:
            row, expires_ms = next(iter(self._expiries.items()))
            if expires_ms > now_ms:
                break
            if pinned(self, *row):
                del self._expiries[row]
            else:
                self._delete(*row)
            swept += 1
        return swept

    def purge(self, now_ms: int, every_ms: int) -> None:
        """There are no files."""

    def _delete(self, group: bytes, slot: bytes) -> None:
        self._expiries.pop((group, slot), None)
        if self._groups.get(group, {}).pop(slot, None) is not None and not self._groups[group]:
            del self._groups[group]
