"""What one speaker's recent queries show together, when no three of them are alike."""

from dejavox.detect.bucket import Row
from dejavox_schemas.internal import Link, Match

# Honest callers make a pair now and then, by retrying through another encoder.
_PAIRS_IN_A_BURST, _BURST_ROWS = 4, 16
_PAIRS_IN_A_BUCKET = 8
_MANY_UNSCORABLE = 30


def pairs(row: Row, others: list[Row]) -> list[Match]:
    """An attacker who draws a new disguise for each antithetic pair still sends pairs."""
    if not row.paired:
        return []
    earlier = [other for other in others if other.paired and other.cluster != row.cluster]
    recent = [other for other in others[: _BURST_ROWS - 1] if other in earlier]
    if len(recent) + 1 >= _PAIRS_IN_A_BURST:
        earlier = recent
    elif len(earlier) + 1 < _PAIRS_IN_A_BUCKET:
        return []
    return [Match(Link.PAIRED, row.sighting, o.sighting) for o in earlier[: _PAIRS_IN_A_BUCKET - 1]]


def unscorable(row: Row, others: list[Row]) -> list[Match]:
    """Where most of many queries cannot be scored, the detector is blind, and says so."""
    blank = {other.sighting.digest: other for other in others if not other.frames}
    blank.pop(row.sighting.digest, None)
    if len(blank) + 1 < _MANY_UNSCORABLE:
        return []
    since = min(other.number for other in blank.values())
    if sum(other.number > since for other in others if other.frames) > len(blank):
        return []
    # The query that reaches the threshold names all of the others; later ones name one.
    named = list(blank.values())[: None if len(blank) + 1 == _MANY_UNSCORABLE else 1]
    return [Match(Link.UNSCORABLE, row.sighting, other.sighting) for other in named]
