"""Whether one account's one-shot flags are more than the check's false alarms would explain."""

from typing import NamedTuple

import msgspec

from dejavox import thresholds
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.state.table import Table
from dejavox_schemas.internal import OneShotResult

# The word that is hashed is part of the state format.
_GROUP = hashing.digest("inspections")


class Check(NamedTuple):
    time_ms: int
    audio_hash: int
    flagged: bool


_decoder = msgspec.msgpack.Decoder(list[Check])


def record(result: OneShotResult, table: Table, rules: Rules) -> list[Check]:
    """Store one check, and return the account's recent ones.

    Each audio counts once, since the same audio always gets the same answer.
    """
    query = result.query
    slot = hashing.digest(query.tenant, query.speaker)
    stored = table.get(_GROUP, slot)
    checks = {check.audio_hash: check for check in (_decoder.decode(stored) if stored else [])}
    checks[query.audio_hash] = Check(query.time_ms, query.audio_hash, result.outcome == "flagged")
    latest = sorted(checks.values())[-thresholds.ONE_SHOT_CHECKS :]
    recent = [check for check in latest if check.time_ms >= latest[-1].time_ms - rules.window_ms]
    table.put(_GROUP, slot, msgspec.msgpack.encode(recent))
    return recent


def beyond_chance(flags: int, checks: int, false_flag_rate: float) -> bool:
    """Customers' own false-flag rates vary around the given one, so the count is beta-binomial."""
    from scipy.stats import betabinom  # It is slow to load, and needed only with a speaker model.

    rate, total = min(max(false_flag_rate, 0.01), 0.99), 1 / thresholds.ONE_SHOT_CORRELATION - 1
    at_least_so_many = betabinom.sf(flags - 1, checks, rate * total, (1 - rate) * total)
    return bool(at_least_so_many < thresholds.ONE_SHOT_ODDS)
