"""Whether one speaker's FraudWhistler flags are more than its false alarms would explain."""

import msgspec
import numpy as np
from scipy.special import betaln, gammaln

from dejavox.detect import hashing
from dejavox.detect.rules import Rules
from dejavox.state.table import Table
from dejavox_schemas.internal import Inspection

_GROUP = hashing.digest("inspections")
_RECENT = 64
_ODDS = 1e-4
# False flags bunch in customers with a poor enrolment or line. This is the correlation between
# one customer's trials that is allowed for; with none, they would be paged for far too soon.
CORRELATION = 0.1

_decoder = msgspec.msgpack.Decoder(list[tuple[int, int, bool]])


def record(inspection: Inspection, table: Table, rules: Rules) -> bool:
    """Note one check, and say if the speaker's recent ones are now beyond chance.

    Each audio counts once, since the same audio always gets the same answer.
    """
    seen = inspection.sighting
    slot = hashing.digest(seen.tenant, seen.speaker)
    stored = table.get(_GROUP, slot)
    checks = {
        digest: (time_ms, digest, flag)
        for time_ms, digest, flag in _decoder.decode(stored or b"\x90")
    }
    checks[seen.digest] = (seen.time_ms, seen.digest, inspection.outcome == "flagged")
    recent = sorted(checks.values())[-_RECENT:]
    recent = [check for check in recent if check[0] >= recent[-1][0] - rules.window_ms]
    table.put(_GROUP, slot, msgspec.msgpack.encode(recent))
    flags = sum(flag for *_, flag in recent)
    return flags > 1 and beyond_chance(flags, len(recent), inspection.false_flag_rate)


def beyond_chance(flags: int, checks: int, false_flag_rate: float) -> bool:
    """By the tail of a beta-binomial distribution."""
    a, b = beta_shape(false_flag_rate)
    k = np.arange(flags, checks + 1)
    ways = gammaln(checks + 1) - gammaln(k + 1) - gammaln(checks - k + 1)
    return bool(np.exp(ways + betaln(k + a, checks - k + b) - betaln(a, b)).sum() < _ODDS)


def beta_shape(false_flag_rate: float) -> tuple[float, float]:
    """Of the spread of customers' own rates around this one."""
    rate, total = min(max(false_flag_rate, 0.01), 0.99), 1 / CORRELATION - 1
    return rate * total, (1 - rate) * total
