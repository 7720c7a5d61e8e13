"""The queries whose home is this partition, each under its address until it expires."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejavox.stages import hashing
from dejavox.state.store import GROUP_BYTES
from dejavox.state.table import Table
from dejavox_schemas.internal import Address, Decision, Features, QueryInfo, Result

# The slots of a query's group. The last two are used only while decisions come late.
_QUERY, _RESULT, _MAY_MATCH = b"", b"r", b"m"


class StoredQuery(Struct, array_like=True, frozen=True):
    bucket: bytes
    """The key of its home bucket, or nothing if it is in none."""
    query: QueryInfo
    views: list[Features]


_decoder = msgspec.msgpack.Decoder(StoredQuery)


def number_of(key: bytes, query: QueryInfo) -> int:
    return hashing.number(key, query.query_hash)


class Homes:
    def __init__(self, table: Table, partition: int) -> None:
        self._table, self.partition = table, partition

    def address(self, number: int) -> Address:
        return Address(self.partition, number)

    def has(self, number: int) -> bool:
        return self._table.get(_group(number), _QUERY) is not None

    def get(self, number: int) -> StoredQuery | None:
        """None once it has expired."""
        row = self._table.get(_group(number), _QUERY)
        return _decoder.decode(row) if row else None

    def decided(self, number: int) -> StoredQuery | None:
        """As `get`, with the late decision if that has come."""
        stored = self.get(number)
        if not stored or not (row := self._table.get(_group(number), _RESULT)):
            return stored
        result = msgspec.msgpack.decode(row, type=Result)
        return replace(stored, query=_decided(stored.query, result))

    def put(self, number: int, stored: StoredQuery) -> None:
        self._table.put(_group(number), _QUERY, msgspec.msgpack.encode(stored))

    def for_a_match(self, number: int, query: QueryInfo) -> QueryInfo:
        """The query with its late decision. If it has none yet, that will be sent on after it."""
        if query.accepted is not None:
            return query
        if row := self._table.get(_group(number), _RESULT):
            return _decided(query, msgspec.msgpack.decode(row, type=Result))
        self._table.put(_group(number), _MAY_MATCH, b"1")
        return query

    def decide(self, number: int, result: Result) -> list[Decision]:
        """Only the few queries that may be in a match trouble the campaign stage."""
        stored, group = self.get(number), _group(number)
        if not stored or result.tenant not in (None, stored.query.tenant):
            return []
        self._table.put(group, _RESULT, msgspec.msgpack.encode(replace(result, key=b"")))
        may_match = self._table.get(group, _MAY_MATCH)
        return [Decision(_decided(stored.query, result))] if may_match else []


def _group(number: int) -> bytes:
    return number.to_bytes(GROUP_BYTES, "little")


def _decided(query: QueryInfo, result: Result) -> QueryInfo:
    score = query.score if result.score is None else result.score
    return replace(query, accepted=result.accepted, score=score)
