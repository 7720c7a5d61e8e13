"""Merges what the verifier said about one query, in however many events and in any order."""

from typing import Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

_STRENGTH = {None: 0, False: 1, True: 2}


class Decided(Protocol):
    @property
    def accepted(self) -> bool | None: ...
    @property
    def score(self) -> float | None: ...


_D = TypeVar("_D", bound=Decided)


def merged(known: _D, event: Decided) -> _D:
    """Return `known` with the event's decision and score merged in, or itself if nothing changes.

    An acceptance outranks a rejection, since the caller was let in, and a rejection outranks no
    decision. The score is the one that came with the strongest decision, or the highest of those.
    """
    events: list[Decided] = [known, event]
    weaker, stronger = sorted(events, key=_rank)
    score = weaker.score if stronger.score is None else stronger.score
    if (stronger.accepted, score) == (known.accepted, known.score):
        return known
    assert isinstance(known, Struct)
    return replace(known, accepted=stronger.accepted, score=score)


def _rank(event: Decided) -> tuple[int, bool, float]:
    return _STRENGTH[event.accepted], event.score is not None, event.score or 0
