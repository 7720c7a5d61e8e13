"""Text for a person at a terminal."""

import logging
import sys
import time


def printable(text: str) -> str:
    """Senders choose their ids and accounts, so control characters are shown and not obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """On standard error, which leaves standard output to results."""
    wipe = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(wipe + printable(message), file=sys.stderr)


def start_logging(*, verbose: bool) -> None:
    logging.Formatter.converter = time.gmtime
    line, when = "%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"
    logging.basicConfig(level=logging.INFO if verbose else logging.ERROR, format=line, datefmt=when)
    logging.getLogger("dejavox").setLevel(logging.INFO)
    # aiokafka logs an error for every retry, ten times a second while a broker is away.
    logging.getLogger("aiokafka").propagate = verbose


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
