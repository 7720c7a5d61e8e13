"""What makes a second use of a recording a retry, and not a replay."""

from typing import Protocol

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


def is_retry(a: Sent, b: Sent, within_ms: int) -> bool:
    """A retry is in the same call, or at one account within that time and from no other caller."""
    if a.call and b.call:
        return a.call == b.call
    if not a.speaker or a.speaker != b.speaker or abs(a.time_ms - b.time_ms) > within_ms:
        return False
    return not (a.source and b.source) or without_port(a.source) == without_port(b.source)
