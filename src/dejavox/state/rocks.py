"""The RocksDB store, for one partition of a worker or for all of an embedded run.

    r <group> <slot>          ->  <stamp> <value>    a row
    x <stamp> <group> <slot>  ->                     an index of rows by stamp
    m <name>                  ->  a number           facts about the store

A stamp is 8 bytes, big-endian, so the index is in order of time. It is when the row would expire
under the store's first window. When the window changes, no row is rewritten: the store records the
difference as its *shift*, and a row expires at its stamp less the shift.
"""

import functools
import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import rocksdict

from dejavox.state.table import GROUP_BYTES, Pinned, Write

_OFFSET, _PURGED, _KEEP, _SHIFT = b"m offset", b"m purged", b"m keep", b"m shift"


@functools.cache
def _options() -> rocksdict.Options:
    """Shared, so that one cache and one write budget serve all of a process's partitions."""
    table = rocksdict.BlockBasedOptions()
    table.set_bloom_filter(10, False)
    table.set_block_cache(rocksdict.Cache(64 * 2**20))
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_prefix_extractor(rocksdict.SliceTransform.create_max_len_prefix(1 + GROUP_BYTES))
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_write_buffer_size(32 * 2**20)
    options.set_write_buffer_manager(rocksdict.WriteBufferManager(96 * 2**20, False))
    options.set_compression_type(rocksdict.DBCompressionType.lz4())
    options.set_max_open_files(256)
    # The manifest names each file's first and last key. This rewrites it whenever the files change.
    options.set_max_manifest_file_size(1)
    options.set_max_log_file_size(2**17)
    options.set_keep_log_file_num(2)
    options.set_stats_dump_period_sec(0)
    return options


class RocksStore:
    def __init__(self, path: Path) -> None:
        self._db = rocksdict.Rdict(str(path), _options())
        self._in_group = rocksdict.ReadOptions()
        self._in_group.set_prefix_same_as_start(True)
        self._in_order = rocksdict.ReadOptions()
        self._in_order.set_total_order_seek(True)
        # A sweep starts where the last one ended, so as not to step over its tombstones.
        self._swept_to = b"x"
        self._shift_ms = self._number(_SHIFT) or 0
        self._purging: threading.Thread | None = None

    @property
    def offset(self) -> int | None:
        """The offset of the last changelog record that was applied."""
        return self._number(_OFFSET)

    def get(self, group: bytes, slot: bytes) -> bytes | None:
        stored: bytes | None = self._db.get(b"r" + group + slot)
        return None if stored is None else stored[8:]

    def rows(self, group: bytes) -> dict[bytes, bytes]:
        found = self._db.items(from_key=b"r" + group, read_opt=self._in_group)
        return {key[1 + GROUP_BYTES :]: stored[8:] for key, stored in found}  # type: ignore[index,misc]

    def apply(self, writes: list[Write], offset: int | None = None) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for group, slot, value, expires_ms in writes:
            if value is None:
                batch.delete(b"r" + group + slot)
            else:
                stamp = (expires_ms + self._shift_ms).to_bytes(8)
                batch.put(b"r" + group + slot, stamp + value)
                batch.put(index := b"x" + stamp + group + slot, b"")
                self._swept_to = min(self._swept_to, index)
        if offset is not None:
            batch.put(_OFFSET, b"%d" % offset)
        self._db.write(batch)

    def set_keep(self, keep_ms: int, now_ms: int) -> None:
        earlier_keep_ms = self._number(_KEEP)
        if earlier_keep_ms is None:
            # The window was not recorded. No row was written later than now, so the last stamp
            # shows how long it was at least.
            last = self._db.keys(backwards=True, from_key=b"y", read_opt=self._in_order)
            index = next(iter(last), b"")
            assert isinstance(index, bytes)
            stamp_ms = int.from_bytes(index[1:9]) if index.startswith(b"x") else 0
            earlier_keep_ms = max(keep_ms, stamp_ms - now_ms)
        self._shift_ms += earlier_keep_ms - keep_ms
        batch = rocksdict.WriteBatch(raw_mode=True)
        batch.put(_KEEP, b"%d" % keep_ms)
        batch.put(_SHIFT, b"%d" % self._shift_ms)
        self._db.write(batch)

    def sweep(self, now_ms: int, limit: int, pinned: Pinned) -> int:
        end = b"x" + max(now_ms + self._shift_ms + 1, 0).to_bytes(8)
        batch = rocksdict.WriteBatch(raw_mode=True)
        swept = 0
        for index in self._db.keys(from_key=self._swept_to, read_opt=self._in_order):
            assert isinstance(index, bytes)
            self._swept_to = index
            if index >= end or swept == limit:
                break
            stamp, group, slot = index[1:9], index[9 : 9 + GROUP_BYTES], index[9 + GROUP_BYTES :]
            stored = self._db.get(row := b"r" + group + slot) or b""
            # A row that was written again has another stamp, and a later entry in the index.
            if stored[:8] == stamp and not pinned(self, group, slot):
                batch.delete(row)
            batch.delete(index)
            swept += 1
        if swept:
            self._db.write(batch)
        return swept

    def purge(self, now_ms: int, every_ms: int) -> None:
        """Start a compaction if one is due: until then, deleted rows are still in the files."""
        purged_ms = self._number(_PURGED)
        if purged_ms is None:
            self._db.put(_PURGED, b"%d" % now_ms)
        elif now_ms - purged_ms >= every_ms and not (self._purging and self._purging.is_alive()):
            self._purging = threading.Thread(target=self._compact, args=(now_ms,), name="purge")
            self._purging.start()

    def close(self, *, finish_purge: bool = True) -> None:
        cancelling = not finish_purge and self._purging is not None and self._purging.is_alive()
        if cancelling:
            self._db.cancel_all_background(True)
        if self._purging:
            self._purging.join()
        # Once cancelled, RocksDB refuses the last flush. Its write-ahead log has those rows.
        with suppress(Exception) if cancelling else nullcontext():
            self._db.close()

    def _compact(self, now_ms: int) -> None:
        options = rocksdict.CompactOptions()
        options.set_bottommost_level_compaction(
            rocksdict.BottommostLevelCompaction.force_optimized()
        )
        self._db.compact_range(None, None, options)
        self._db.put(_PURGED, b"%d" % now_ms)

    def _number(self, key: bytes) -> int | None:
        stored = self._db.get(key)
        return None if stored is None else int(stored)
