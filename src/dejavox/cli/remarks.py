"""One line of `doctor`'s report."""

from typing import Literal

Level = Literal["ok", "note", "FIX"]
Remark = tuple[Level, str]
