"""The attack lab. It tests the detector, and attacks only a model loaded in its own process."""
