"""Joins the verifier's late results to their queries, in either order, under the query's id."""

import msgspec

from dejavox.stages.outputs import Joined, Output
from dejavox.state.table import Table
from dejavox_schemas.internal import Address, Answer, Awaited, Result

# The slots of an id's group.
_QUERIES, _JOINED_RESULT = b"asked", b"met"
LONE_RESULT = b"lone"
"""A result that has not met its query. If it expires in this slot, it never did."""

# Ids should be unique. This bounds the cost of a client that sends the same one every time.
_QUERIES_FOR_AN_ID = 16


def add_query(awaited: Awaited, table: Table) -> list[Output]:
    key = awaited.key
    if row := table.get(key, LONE_RESULT):
        table.put(key, LONE_RESULT, None)
        table.put(key, _JOINED_RESULT, row)
        return [Answer(awaited.address, _result(row)), Joined()]
    if row := table.get(key, _JOINED_RESULT):
        return [Answer(awaited.address, _result(row))]
    waiting = [*dict.fromkeys([*_waiting(table, key), awaited.address])][-_QUERIES_FOR_AN_ID:]
    table.put(key, _QUERIES, msgspec.msgpack.encode(waiting))
    return []


def add_result(result: Result, table: Table) -> list[Output]:
    """The first result for an id stands."""
    key = result.key
    if table.get(key, _JOINED_RESULT) or table.get(key, LONE_RESULT):
        return []
    waiting = _waiting(table, key)
    table.put(key, _JOINED_RESULT if waiting else LONE_RESULT, msgspec.msgpack.encode(result))
    if not waiting:
        return []
    table.put(key, _QUERIES, None)
    return [*(Answer(address, result) for address in waiting), Joined()]


def _waiting(table: Table, key: bytes) -> list[Address]:
    row = table.get(key, _QUERIES)
    return msgspec.msgpack.decode(row, type=list[Address]) if row else []


def _result(row: bytes) -> Result:
    return msgspec.msgpack.decode(row, type=Result)
