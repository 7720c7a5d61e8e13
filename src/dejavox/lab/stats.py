"""The figures that the report is made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

EARLY_QUERIES = 12
"""EDR's Q: a quarter of FakeBob's first step, which is before the attacker has learnt anything."""


def strides(found: Sequence[int | None]) -> dict[str, Any]:
    """From the query at which each attack was first flagged, or None. ADS is of those caught."""
    caught = [stride for stride in found if stride]
    return {
        "attacks": len(found),
        "caught": len(caught) / len(found),
        "ads": float(np.mean(caught)) if caught else None,
        "edr": sum(stride <= EARLY_QUERIES for stride in caught) / len(found),
        "strides": list(found),
    }
