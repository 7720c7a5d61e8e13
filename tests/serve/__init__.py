"""`dejavox serve`, as real processes on loopback."""
