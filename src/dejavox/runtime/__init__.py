"""Runs the stages. `topology.py` joins them, and `embedded.py` runs that in one process."""
