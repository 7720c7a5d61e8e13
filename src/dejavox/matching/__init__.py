"""Comparisons that decide from their features alone whether one clip is a copy of another."""
