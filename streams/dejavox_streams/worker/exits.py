"""Exits or restarts a worker. On any failure, it stops before anything else is committed."""

import logging
import multiprocessing
import os
import sys
import threading
from typing import NoReturn

from aiokafka.errors import CommitFailedError, KafkaTimeoutError

from dejavox.errors import DejavoxError
from dejavox.state.rocks import Damaged
from dejavox_streams.client.connection import explain
from dejavox_streams.monitoring import metrics
from dejavox_streams.worker import stores

log = logging.getLogger("dejavox")

_told_to_stop = threading.Event()


class Interrupted(Exception):
    """A temporary failure, not caused by settings or input, after which the worker restarts."""


def exit_or_restart(error: BaseException) -> NoReturn:
    """End the process immediately. If the error may be temporary, re-execute the same command."""
    if isinstance(error, Damaged):
        error = _discard(error)
    may_pass = isinstance(error, Interrupted | CommitFailedError | KafkaTimeoutError | TimeoutError)
    may_pass = may_pass or getattr(error, "retriable", False)
    expected = may_pass or isinstance(error, DejavoxError) or "kafka" in type(error).__module__
    if may_pass and _told_to_stop.is_set():  # A new process would not know of the signal.
        log.warning("%s", explain(error))
        _exit_cleanly()
    action = "Starting again from the last commit" if may_pass else "Stopping, with nothing lost"
    log.error("%s. %s", action, explain(error), exc_info=None if expected else error)
    _end_children()
    if may_pass:
        os.environ[metrics.CARRIED] = metrics.carry_over()
        os.execv(sys.executable, sys.orig_argv)
    os._exit(2)


def _discard(damage: Damaged) -> Interrupted:
    stores.discard(damage.path)
    return Interrupted(f"{damage.path} is damaged ({damage.cause}), and will be rebuilt")


def exit_within(seconds: float) -> None:
    """Schedule a clean exit after `seconds`, even if an unreachable broker blocks the commit."""
    _told_to_stop.set()
    timer = threading.Timer(seconds, _exit_cleanly)
    timer.daemon = True
    timer.start()


def _exit_cleanly() -> NoReturn:
    log.info("Stopped. Work that was not committed will be done again.")
    _end_children()
    os._exit(0)


def _end_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
