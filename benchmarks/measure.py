"""Timing, and the rows of the results table."""

import resource
import subprocess
import time
from dataclasses import dataclass

from tests.support.deployment import DEJAVOX, environment


@dataclass(frozen=True)
class Row:
    measure: str
    value: float
    unit: str
    target: str = ""
    detail: str = ""


def cpu_ms(function, items):
    """Per item."""
    started = time.process_time()
    for item in items:
        function(item)
    return 1000 * (time.process_time() - started) / len(items)


def interleaved_ms(*contenders, rounds=10):
    """Each is a function and its items. They take turns, so a busy moment slows all alike."""
    totals = [0.0] * len(contenders)
    for turn in range(rounds):
        for n, (function, items) in enumerate(contenders):
            share = items[len(items) * turn // rounds : len(items) * (turn + 1) // rounds]
            totals[n] += cpu_ms(function, share) * len(share) / len(items)
    return totals


def command(*arguments, **variables):
    """The wall and CPU seconds of a `dejavox` command, its children included."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    done = subprocess.run(
        [*DEJAVOX, *map(str, arguments)],
        capture_output=True,
        env=environment(**variables),
        check=False,
    )
    assert done.returncode in (0, 1), done.stderr.decode()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - started, sum(after[:2]) - sum(before[:2])
