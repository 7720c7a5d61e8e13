"""How often FraudWhistler's false flags alone would page somebody, by simulation."""

from typing import Any

import numpy as np

from dejavox.stages.cluster.accounts import beyond_chance
from dejavox.thresholds import DEFAULT

_CUSTOMERS = 200_000
_QUERIES = (1, 3, 10, 30)
# Between one customer's trials: none, what the rule allows for, and three times that.
_CORRELATIONS = (0.0, 0.1, 0.3)


def false_pages(rate: float, assumed_rate: float, seed: int) -> dict[str, Any]:
    """Simulate pages per thousand customers in a window, if `rate` of their trials are flagged."""
    rng, most = np.random.default_rng(seed), max(_QUERIES)
    needed = [
        next((k for k in range(2, n + 1) if beyond_chance(k, n, assumed_rate, DEFAULT)), n + 1)
        for n in range(1, most + 1)
    ]
    rows = []
    for correlation in _CORRELATIONS:
        own = np.full(_CUSTOMERS, rate)
        if correlation and 0 < rate < 1:
            total = 1 / correlation - 1
            own = rng.beta(rate * total, (1 - rate) * total, _CUSTOMERS)
        flags = (rng.random((_CUSTOMERS, most)) < own[:, None]).cumsum(axis=1)
        paged = np.logical_or.accumulate(flags >= needed, axis=1).mean(axis=0)
        rows.append(
            {"correlation": correlation, "pages": [float(1000 * paged[n - 1]) for n in _QUERIES]}
        )
    return {
        "rate": rate,
        "assumed_rate": assumed_rate,
        "queries": _QUERIES,
        "rows": rows,
        "soonest": next((n for n, k in enumerate(needed, 1) if k <= n), None),
    }
