"""The failures that Dejavox explains to its user instead of showing a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class DejavoxError(Exception):
    """A command cannot go on. The message says why, and what to do about it."""


class Outage(DejavoxError):
    """A service that reading needs is away. That says nothing of the record, which must wait."""

    retriable = True


class Rejected(ValueError):
    """One query is unreadable or over a limit. The message names the cause and quotes no audio."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports that only an optional part of the installation provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DejavoxError(
            f"This needs the '{extra}' extra ({error.name} is missing). "
            f"In a clone of Dejavox, run: pip install '.[{extra}]'"
        ) from None
