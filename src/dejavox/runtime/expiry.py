"""Deletes expired rows. It goes by the local clock, and so needs neither traffic nor a broker."""

from dejavox.rules import Rules
from dejavox.runtime import unsent_alerts
from dejavox.stages.campaign import ledger
from dejavox.state.table import Store

# A slice takes a few milliseconds, and is far more rows than one query writes.
_ROWS_PER_SLICE = 1_000


def expire_slice(store: Store, rules: Rules, now_ms: int) -> bool:
    """Delete some expired rows. Returns whether to call again at once, because more may be left."""
    if store.sweep(now_ms, _ROWS_PER_SLICE, _is_pinned) == _ROWS_PER_SLICE:
        return True
    store.purge(now_ms, rules.purge_ms)
    return False


def _is_pinned(store: Store, group: bytes, slot: bytes) -> bool:
    return group == unsent_alerts.GROUP or ledger.is_pinned(store, group, slot)
