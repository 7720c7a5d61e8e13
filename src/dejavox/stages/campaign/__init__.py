"""Stage 3: matches join queries into campaigns, whose findings open, change and close.

    Match ──► classify ─► matches ───┐
                 │                   ├─► findings ─► alerts and verdicts
    Report ──────┼──────► accounts ──┤
                 ▼                   │
    Tick ────► sounds ──► hindsight ─┘

Begin with `stage.py`, which calls the rest. `findings.py` describes a finding's life.
"""
