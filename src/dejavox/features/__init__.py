"""Feature extraction: FBANK, Ad-LSH, anchored keys, the signature and the waveform sketch.

Begin with `analysis.py`, which calls the rest.
"""
