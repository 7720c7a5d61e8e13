"""Text for a person at a terminal."""

import sys
import time


def printable(text: str) -> str:
    """Senders choose their ids and accounts, so control characters are shown and not obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """On standard error, which leaves standard output to results."""
    wipe = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(wipe + printable(message), file=sys.stderr)


class Progress:
    """A line that rewrites itself on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._shown_at = time.monotonic()

    def __call__(self, message: str) -> None:
        if time.monotonic() - self._shown_at >= (0.2 if self._live else 10):
            self._shown_at = time.monotonic()
            sys.stderr.write(f"\r\x1b[K{message}" if self._live else f"{message}\n")
            sys.stderr.flush()
