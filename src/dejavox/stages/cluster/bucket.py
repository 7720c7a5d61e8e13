"""A bucket as it is stored: a small row for each of the latest queries under one key."""

import functools
import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import TypeVar

import msgspec
from msgspec import Struct

from dejavox.state.table import Table
from dejavox_schemas.internal import Address, Spot


class Entry(Struct, array_like=True):
    slot: int
    """Where in the bucket the row is stored."""
    number: int
    """Counts up within the bucket, in order of arrival."""
    cluster: int
    """Entries with the same value have matched each other, directly or through others."""
    time_ms: int


class HomeEntry(Entry, array_like=True):
    """In the bucket of an account or a call."""

    stored_as: int
    """The number of the query's address."""
    frames: int
    earlier_uses: int = 0
    """How many times the same audio had already been sent."""
    paired: bool = False
    """The query is a tight copy, but not an exact one, of one that had matched nothing."""


class KeyEntry(Entry, array_like=True):
    """In the bucket of an anchored key."""

    address: Address
    spot: Spot
    excerpt: bytes


_E = TypeVar("_E", bound=Entry)
_decoder_of = functools.cache(msgspec.msgpack.Decoder)


def read(table: Table, key: bytes, kind: type[_E]) -> list[_E]:
    """The bucket's entries, newest first."""
    entries: list[_E] = list(map(_decoder_of(kind).decode, table.rows(key).values()))
    entries.sort(key=attrgetter("number"), reverse=True)
    return entries


def write(table: Table, key: bytes, entry: Entry) -> None:
    table.put(key, _slot(entry.slot), msgspec.msgpack.encode(entry))


def delete(table: Table, key: bytes, slot: int) -> None:
    table.put(key, _slot(slot), None)


def add(table: Table, key: bytes, entry: _E, entries: list[_E], evicted: Iterable[_E]) -> None:
    """Put `entry` in a bucket that holds `entries`, and delete the `evicted` ones.

    Slots are used again, or a busy bucket would fill with tombstones for reads to step over.
    """
    taken = {other.slot for other in entries}
    for other in evicted:
        taken.discard(other.slot)
        delete(table, key, other.slot)
    entry.slot = next(slot for slot in itertools.count() if slot not in taken)
    write(table, key, entry)


def _slot(slot: int) -> bytes:
    return slot.to_bytes(slot.bit_length() // 8 + 1)
