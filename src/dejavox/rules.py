"""What a deployment can choose about detection, and the periods that follow from its window."""

from dataclasses import dataclass
from typing import Literal

from dejavox import thresholds

Profile = Literal["default", "paper"]


@dataclass(frozen=True)
class Rules:
    profile: Profile = "default"
    window_ms: int = 24 * 3_600_000
    channel: int | None = None
    match_score: float = thresholds.MATCH_SCORE
    close_score: float = thresholds.CLOSE_SCORE
    paper_distance: float = thresholds.PAPER_DISTANCE
    awaits_results: bool = False
    """The verifier's decision on a query may come later, by itself."""

    @property
    def opens_at(self) -> int:
        """The number of attempts that makes a campaign a probing finding."""
        if self.profile == "paper":
            return thresholds.CONFIRMED_ABOVE + 1
        return thresholds.OPENS_AT

    @property
    def grace_ms(self) -> int:
        """How late a record may be and still meet everything in its window: 1 h in 24."""
        return max(self.window_ms // 24, 2_000)

    @property
    def keep_ms(self) -> int:
        """How long a row stays after it is written."""
        return self.window_ms + self.grace_ms

    @property
    def close_after_ms(self) -> int:
        """How long a finding stays open once it has stopped growing.

        This is a little over the window, so that a query at the window's very end gets there first.
        """
        return self.window_ms + min(self.grace_ms // 2, 60_000)

    @property
    def purge_ms(self) -> int:
        """How often deleted rows are compacted out of RocksDB's files."""
        return max(self.window_ms // 4, 2_000)
