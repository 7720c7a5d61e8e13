"""Stage 2: a posting is compared with the others in its bucket, and matches come out.

Begin with `stage.py`, which calls the rest.
"""
