"""What the tests and the benchmarks share: speech, a real broker, and real worker processes."""

import os
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def need(present, what):
    """Skip with a reason, except in CI, where everything must be there."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}", **_ANY_LEVEL)


_ANY_LEVEL = {} if os.environ.get("CI") else {"allow_module_level": True}


def wait_for(condition, what, timeout=90):
    """The first true value of `condition()`. The time limit only keeps a failure from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value
