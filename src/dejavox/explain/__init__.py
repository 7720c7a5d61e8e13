"""A finding as a page for an analyst, made from its alerts and its members' original records."""
