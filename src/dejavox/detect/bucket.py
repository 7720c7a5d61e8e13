"""A hash bucket: a row for each posting, and which rows a full bucket gives up."""

import itertools
from collections import Counter
from operator import attrgetter

import msgspec
from msgspec import Struct

from dejavox.detect.signature import FRAME_BYTES
from dejavox.state.table import Table
from dejavox_schemas.internal import KeyKind, Sighting

# Rows in a `default` bucket. The speaker's must outlast genuine queries sent in between.
SPEAKER_ROWS = 48
HASH_ROWS = 16
_UNSCORABLE_ROWS = 32
# Long clips fill the speaker's bucket sooner, so that a query's cost grows only with its length.
_FRAMES_PER_ROW = 128
_FEWEST_ROWS = 4


class Row(Struct, array_like=True):
    number: int
    """Counts up within the bucket."""
    sighting: Sighting
    frames: bytes
    cluster: int
    """Rows with the same value have been matched with each other, directly or not."""
    repeats: int = 0
    """How many times this audio had already been sent."""
    paired: bool = False
    """It is a close copy, but not an exact one, of an earlier row."""
    refereed: bool = False
    """It cost a FastDTW call."""
    slot: int = 0
    """Where in the bucket it is stored."""


_decoder = msgspec.msgpack.Decoder(Row)


def read(table: Table, key: bytes) -> list[Row]:
    """Newest first."""
    rows = [_decoder.decode(value) for value in table.rows(key).values()]
    return sorted(rows, key=attrgetter("number"), reverse=True)


def write(table: Table, key: bytes, row: Row) -> None:
    table.put(key, row.slot.to_bytes(8), msgspec.msgpack.encode(row))


def add(table: Table, key: bytes, row: Row, rows: list[Row], gone: list[Row]) -> None:
    """Slots are used again, or a busy bucket would fill with tombstones for reads to step over."""
    taken = {other.slot for other in rows} - {other.slot for other in gone}
    row.slot = next(slot for slot in itertools.count() if slot not in taken)
    for other in gone:
        table.put(key, other.slot.to_bytes(8), None)
    write(table, key, row)


def overflow(kind: KeyKind, rows: list[Row], stale_before_ms: int) -> list[Row]:
    """Which of `rows`, newest first, must go to bring the bucket down to its cap.

    Stale rows go first. After that, clusters keep up to half of the bucket, so a flood of strangers
    cannot push a campaign out, and a campaign cannot push out everything else.
    """
    if len(rows) <= _FEWEST_ROWS:
        return []
    scored = [row for row in rows if row.frames]
    gone = [row for row in rows if not row.frames][_UNSCORABLE_ROWS:]
    cap = SPEAKER_ROWS if kind is KeyKind.SPEAKER else HASH_ROWS
    while len(scored) > cap or (
        len(scored) > _FEWEST_ROWS
        and sum(len(row.frames) for row in scored) > cap * _FRAMES_PER_ROW * FRAME_BYTES
    ):
        older = scored[1:]
        sizes = Counter(row.cluster for row in scored)
        linked = [row for row in older if sizes[row.cluster] > 1]
        alone = [row for row in older if sizes[row.cluster] == 1]
        stale = [row for row in older if row.sighting.time_ms < stale_before_ms]
        victim = (stale or (linked if len(linked) > len(alone) else alone))[-1]
        scored = [row for row in scored if row is not victim]
        gone.append(victim)
    return gone
