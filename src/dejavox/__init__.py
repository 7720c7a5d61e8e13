"""Dejavox catches adversarial probing of speaker recognition. This is its Python API."""

from typing import TYPE_CHECKING

from dejavox.errors import DejavoxError
from dejavox_schemas.public import Query, Verdict

if TYPE_CHECKING:
    from dejavox.runtime.detector import Detector
else:

    def __getattr__(name: str) -> object:
        """Load the signal processing only when it is asked for: most commands do without it."""
        if name != "Detector":
            raise AttributeError(f"module 'dejavox' has no attribute {name!r}")
        from dejavox.runtime.detector import Detector

        return Detector


__all__ = ["DejavoxError", "Detector", "Query", "Verdict"]
