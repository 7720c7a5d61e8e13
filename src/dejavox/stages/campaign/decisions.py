"""What is kept for a query whose decision and whose matches arrive apart, in either order."""

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from dejavox.stages import hashing
from dejavox.state.table import Table
from dejavox_schemas.internal import QueryInfo

_GROUP = hashing.digest("late decisions")


class _Late(Struct, array_like=True):
    accepted: bool | None = None
    score: float | None = None
    hearings: dict[int, bool] = field(default_factory=dict)


def decided(table: Table, query: QueryInfo) -> QueryInfo:
    """The query with its late decision, if that has come."""
    late = _read(table, query) if query.accepted is None else _Late()
    if late.accepted is None and late.score is None:
        return query
    return replace(query, accepted=late.accepted, score=late.score)


def save(table: Table, query: QueryInfo) -> dict[int, bool]:
    """Keep the query's decision, and return the hearings that were waiting for it."""
    hearings = _read(table, query).hearings
    _write(table, query, _Late(query.accepted, query.score))
    return hearings


def add_hearings(table: Table, query: QueryInfo, hearings: dict[int, bool]) -> None:
    """For each prompt that an undecided query held, whether it was a copy apart from that."""
    late = _read(table, query)
    for prompt_id, is_copy in hearings.items():
        late.hearings[prompt_id] = is_copy or late.hearings.get(prompt_id, False)
    _write(table, query, late)


def _read(table: Table, query: QueryInfo) -> _Late:
    stored = table.get(_GROUP, query.query_hash.to_bytes(8))
    return msgspec.msgpack.decode(stored, type=_Late) if stored else _Late()


def _write(table: Table, query: QueryInfo, late: _Late) -> None:
    table.put(_GROUP, query.query_hash.to_bytes(8), msgspec.msgpack.encode(late))
