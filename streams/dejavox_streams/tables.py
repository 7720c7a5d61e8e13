"""Faust tables whose partitions are Dejavox's RocksDB stores.

Faust assigns the changelog's partitions and drives recovery. The store is ours because Faust's
reads one key at a time, writes RocksDB ahead of the changelog, and leaves revoked folders on disk.
A changelog record is one sealed batch of writes, which recovery applies whole or not at all.
"""

import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import faust
import msgspec
from faust.stores.base import Store
from faust.types import TP

from dejavox.detect.rules import Rules
from dejavox.state.rocks import RocksStore
from dejavox.state.table import Table, Write
from dejavox_streams.delivery import Batch, Interrupted, Outbox, abandon
from dejavox_streams.health import Health

_CHANGELOG_RECORD_BYTES = 256 * 2**10
_SWEPT_PER_TICK, _SWEPT_PER_STEP = 5_000, 4

_writes = msgspec.msgpack.Decoder(list[Write])


class Partition:
    """One partition's rows, and the batches of its writes that the changelog has yet to get."""

    def __init__(self, path: Path, rules: Rules) -> None:
        self.store = RocksStore(path)
        self.table = Table(self.store, rules.keep_ms)
        self.sealed: deque[bytes] = deque()
        self._rules = rules
        self._steps = 0

    def step(self, now_ms: int) -> None:
        """Call before a stage handles each message."""
        self.seal(_CHANGELOG_RECORD_BYTES)
        self._steps += 1
        self.table.now_ms = now_ms

    def seal(self, over_bytes: int = 0) -> None:
        if writes := self.table.seal(over_bytes):
            self.sealed.append(msgspec.msgpack.encode(writes))

    def expire(self, now_ms: int) -> None:
        """A bounded sweep, which still outruns writing. The changelog forgets rows by age."""
        self.store.sweep(now_ms, _SWEPT_PER_TICK + _SWEPT_PER_STEP * self._steps)
        self.store.purge(now_ms, self._rules.purge_ms)
        self._steps = 0


class PartitionedStore(Store[bytes, bytes]):
    def __init__(self, table: "RocksTable", folder: Path, rules: Rules, health: Health) -> None:
        super().__init__("rocksdb://", table.app, table, table_name=table.name)
        self.partitions: dict[int, Partition] = {}
        self._changelog = table.changelog_topic.get_topic_name()
        self._folder, self._rules, self._health = folder, rules, health

    async def write_changelog(self, counts: dict[int, int], outbox: Outbox) -> None:
        """Send so many of each partition's sealed batches, and then commit them to RocksDB."""
        sent: list[tuple[Partition, Any]] = []
        for number, count in counts.items():
            partition = self.partitions[number]
            for _ in range(count):
                record = partition.sealed.popleft()
                sent.append(
                    (partition, await outbox.send(self._changelog, record, partition=number))
                )
        await outbox.drain()
        for partition, acknowledged in sent:
            partition.table.commit(acknowledged.result().offset)

    def close(self) -> None:
        while self.partitions:
            self.partitions.popitem()[1].store.close(finish_purge=False)

    async def on_rebalance(
        self, assigned: set[TP], revoked: set[TP], newly_assigned: set[TP], generation_id: int = 0
    ) -> None:
        """Hold this worker's partitions and no others, on disk too."""
        mine = {tp.partition for tp in assigned if tp.topic == self._changelog}
        for number in self.partitions.keys() - mine:
            self.partitions.pop(number).store.close(finish_purge=False)
        for path in self._folder.iterdir():
            if path.name.isdecimal() and int(path.name) not in mine:
                # Renamed first, so that a crash cannot leave half of a database under that name.
                path.rename(path.with_suffix(".gone"))
        for path in self._folder.glob("*.gone"):
            shutil.rmtree(path)
        for number in mine - self.partitions.keys():
            self.partitions[number] = Partition(self._folder / str(number), self._rules)

    def persisted_offset(self, tp: TP) -> int | None:
        return self.partitions[tp.partition].store.offset

    def apply_changelog_batch(self, batch: Iterable[Any], to_key: Any, to_value: Any) -> None:
        try:
            for event in batch:
                fetched: Batch = event.value
                writes = [write for r in fetched.records for write in _writes.decode(r.value)]
                self.partitions[fetched.tp.partition].store.apply(writes, fetched.next_offset - 1)
                self._health.progressed()
        except Exception as error:  # Faust would log it, and go on with a hole in the state.
            abandon(error)

    def _by_partition_only(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("Rows are read and written through a partition's Table")

    __getitem__ = __setitem__ = __delitem__ = _by_partition_only
    reset_state = backup_partition = restore_backup = _by_partition_only

    def __iter__(self) -> Iterator[bytes]:
        return iter(())

    def __len__(self) -> int:
        return 0


class RocksTable(faust.Table[bytes, bytes]):
    def __init__(
        self, app: faust.App, folder: Path, rules: Rules, health: Health, **options: Any
    ) -> None:
        # A buffer of 1 would make Faust go on reading the changelog after recovery.
        super().__init__(app, name=folder.name, recovery_buffer_size=2, **options)
        self.store = PartitionedStore(self, folder, rules, health)

    def _new_store(self) -> PartitionedStore:
        return self.store

    async def on_changelog_event(self, event: Any) -> None:
        if event.message.generation_id != self.app.consumer_generation_id:
            abandon(Interrupted("A changelog fetch outlived a rebalance"))
