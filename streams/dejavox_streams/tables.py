"""Faust tables whose partitions are Dejavox's RocksDB stores.

Faust assigns the changelog's partitions and drives recovery. The store is ours because Faust's
reads one key at a time, writes RocksDB ahead of the changelog, and leaves revoked folders on disk.
A changelog record is one sealed batch of writes, which recovery applies whole or not at all.
"""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import faust
from faust.stores.base import Store
from faust.types import TP
from typing_extensions import override

from dejavox.ingest.files import now_ms
from dejavox.runtime.partition import Partition
from dejavox.runtime.topology import Topology
from dejavox.state.rocks import RocksStore
from dejavox_streams.exits import exit_or_restart
from dejavox_streams.health import Health
from dejavox_streams.inputs import Batch


class PartitionedStore(Store[bytes, bytes]):
    def __init__(
        self, table: "RocksTable", folder: Path, topology: Topology, health: Health
    ) -> None:
        super().__init__("rocksdb://", table.app, table, table_name=table.name)
        self.partitions: dict[TP, Partition] = {}
        """By their partition of the changelog."""
        self._databases: dict[TP, RocksStore] = {}
        self._changelog = table.changelog_topic.get_topic_name()
        self._folder, self._topology, self._health = folder, topology, health

    def partition(self, number: int) -> Partition:
        return self.partitions[TP(self._changelog, number)]

    def close(self, keeping: Iterable[TP] = ()) -> None:
        for tp in self.partitions.keys() - keeping:
            del self.partitions[tp]
            self._databases.pop(tp).close(finish_purge=False)

    @override
    async def on_rebalance(
        self, assigned: set[TP], revoked: set[TP], newly_assigned: set[TP], generation_id: int = 0
    ) -> None:
        """Hold this worker's partitions and no others, on disk too."""
        mine = {tp for tp in assigned if tp.topic == self._changelog}
        self.close(keeping=mine)
        for path in self._folder.iterdir():
            if path.name.isdecimal() and TP(self._changelog, int(path.name)) not in mine:
                # Renamed first, so that a crash cannot leave half of a database under that name.
                path.rename(path.with_suffix(".gone"))
        for path in self._folder.glob("*.gone"):
            shutil.rmtree(path)
        for tp in mine - self.partitions.keys():
            self._databases[tp] = RocksStore(self._folder / str(tp.partition))
            self.partitions[tp] = Partition(self._databases[tp], self._topology, now_ms)

    @override
    def persisted_offset(self, tp: TP) -> int | None:
        return self._databases[tp].offset

    @override
    def apply_changelog_batch(self, batch: Iterable[Any], to_key: Any, to_value: Any) -> None:
        try:
            for event in batch:
                fetched: Batch = event.value
                # A batch that was on its way when a rebalance began stays in Faust's buffer until
                # the next recovery, by when its partition may be another worker's.
                if fetched.tp not in self.partitions:
                    continue
                records = ((record.value, record.timestamp) for record in fetched.records)
                self.partitions[fetched.tp].restore(records, fetched.next_offset - 1)
                self._health.progressed()
        except Exception as error:  # Faust would log it, and go on with a hole in the state.
            exit_or_restart(error)

    def _by_partition_only(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("Rows are read and written through a partition's Table")

    __getitem__ = __setitem__ = __delitem__ = _by_partition_only
    reset_state = backup_partition = restore_backup = _by_partition_only

    @override
    def __iter__(self) -> Iterator[bytes]:
        return iter(())

    @override
    def __len__(self) -> int:
        return 0


class RocksTable(faust.Table[bytes, bytes]):
    def __init__(
        self, app: faust.App, folder: Path, topology: Topology, health: Health, **options: Any
    ) -> None:
        # A buffer of 1 would make Faust go on reading the changelog after recovery.
        super().__init__(app, name=folder.name, recovery_buffer_size=2, **options)
        self.store = PartitionedStore(self, folder, topology, health)

    @override
    def _new_store(self) -> PartitionedStore:
        return self.store
