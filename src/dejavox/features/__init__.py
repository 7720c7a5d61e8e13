"""Samples to features: FBANK, Ad-LSH, anchored keys and the signature."""
