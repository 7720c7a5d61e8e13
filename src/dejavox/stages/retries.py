"""What makes a second use of a recording a retry, and not a replay."""

from typing import Protocol, TypeVar

from dejavox.ingest.addresses import without_port


class Sent(Protocol):
    """When a query was sent, and by whom."""

    @property
    def time_ms(self) -> int: ...
    @property
    def speaker(self) -> str: ...
    @property
    def call(self) -> str: ...
    @property
    def source(self) -> str: ...


_S = TypeVar("_S", bound=Sent)


def is_retry(a: Sent, b: Sent, within_ms: int) -> bool:
    """Whether two uses are in one call, or at one account within that time from one caller."""
    if a.call and b.call:
        return a.call == b.call
    if not a.speaker or a.speaker != b.speaker or abs(a.time_ms - b.time_ms) > within_ms:
        return False
    return not (a.source and b.source) or without_port(a.source) == without_port(b.source)


def split_first_attempt(uses: list[_S], within_ms: int) -> tuple[list[_S], list[_S]]:
    """Split sorted uses into the first with its retries, direct or not, and all the others."""
    attempt, others = uses[:1], uses[1:]
    for use in attempt:  # The list grows as retries are found.
        retries = [other for other in others if is_retry(use, other, within_ms)]
        attempt += retries
        others = [other for other in others if other not in retries]
    return attempt, others
