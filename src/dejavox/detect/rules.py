"""What a deployment can choose about detection."""

from dataclasses import dataclass
from typing import Literal

Profile = Literal["default", "paper"]


@dataclass(frozen=True)
class Rules:
    profile: Profile = "default"
    window_ms: int = 24 * 3_600_000
    channel: int | None = None
    match_score: float = 300
    """`default`: a screen score that is a match with no second opinion."""
    close_score: float = 190
    """`default`: the lowest score that is put to FastDTW."""
    paper_distance: float = 1.5
    """`paper`: the largest FastDTW distance of a match, per frame of both clips."""
    fastdtw: bool = True
    """Off only in the lab, to show what it adds. Close calls then pass unexamined."""

    @property
    def opens_at(self) -> int:
        """The size of cluster that is a finding."""
        return 3 if self.profile == "default" else CONFIRMED_ABOVE + 1

    @property
    def grace_ms(self) -> int:
        """How late a record may be and still meet everything in its window: 1 h in 24."""
        return max(self.window_ms // 24, 2_000)

    @property
    def keep_ms(self) -> int:
        """How long a row stays after it is written."""
        return self.window_ms + self.grace_ms

    @property
    def purge_ms(self) -> int:
        """How often deleted rows are compacted out of RocksDB's files."""
        return max(self.window_ms // 4, 2_000)


CONFIRMED_ABOVE = 10
