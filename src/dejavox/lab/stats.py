"""Computes the detection statistics that the report shows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

EARLY_QUERIES = 12
"""The Q of EDR, which is the share of attacks caught within Q queries.

It is a quarter of FakeBob's first step, which is before the attacker has learnt anything.
"""


def strides(found: Sequence[int | None]) -> dict[str, Any]:
    """Summarise how soon attacks were caught.

    `found` has the query at which each attack was first flagged, or None. ADS averages over the
    caught attacks only.
    """
    caught = [stride for stride in found if stride]
    return {
        "attacks": len(found),
        "caught": len(caught) / len(found),
        "ads": float(np.mean(caught)) if caught else None,
        "edr": sum(stride <= EARLY_QUERIES for stride in caught) / len(found),
        "strides": list(found),
    }
