"""The two failures that Dejavox explains to its user instead of showing a traceback."""


class DejavoxError(Exception):
    """A command cannot go on. The message says why, and what to do about it."""


class Rejected(ValueError):
    """One query is unreadable or over a limit. The message names the cause and quotes no audio."""
