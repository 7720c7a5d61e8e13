"""What makes a second use of the same audio a retry, and not a replay."""

from typing import Protocol


class Sent(Protocol):
    """When a query was sent, and by whom."""

    @property
    def time_ms(self) -> int: ...
    @property
    def speaker(self) -> str: ...
    @property
    def call(self) -> str: ...


def is_retry(a: Sent, b: Sent, within_ms: int) -> bool:
    """A retry is in the same call, or at the same account within that time."""
    if a.call and a.call == b.call:
        return True
    return bool(a.speaker) and a.speaker == b.speaker and abs(a.time_ms - b.time_ms) <= within_ms
