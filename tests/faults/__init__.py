"""The fault suite. `python -m tests.faults` runs its long form."""
