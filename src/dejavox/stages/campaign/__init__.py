"""Stage 3: matches join queries into campaigns, whose findings open, change and close.

Begin with `stage.py`, which calls the rest. `findings.py` tells a finding's life.
"""
