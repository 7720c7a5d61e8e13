"""Text for a person at a terminal."""

import logging
import sys
import threading
import time
from typing import NoReturn

from tqdm import tqdm

# tqdm would make a lock to share between processes, which outlives one that is killed.
tqdm.set_lock(threading.RLock())


def printable(text: str) -> str:
    """Senders choose their ids and accounts, so control characters are shown and not obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """On standard error, which leaves standard output to results, and above any progress bar."""
    tqdm.write(printable(message), file=sys.stderr)


def progress_bar(unit: str) -> "tqdm[NoReturn]":
    """A count that rewrites itself on a terminal, and stays out of a log."""
    return tqdm(unit=f" {unit}", delay=0.2, leave=False, disable=None)


def start_logging(*, verbose: bool) -> None:
    logging.Formatter.converter = time.gmtime
    line, when = "%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"
    logging.basicConfig(level=logging.INFO if verbose else logging.ERROR, format=line, datefmt=when)
    logging.getLogger("dejavox").setLevel(logging.INFO)
    # aiokafka logs an error for every retry, ten times a second while a broker is away.
    logging.getLogger("aiokafka").propagate = verbose
