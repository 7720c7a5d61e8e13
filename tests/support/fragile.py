"""`dejavox` with a decoder that crashes on audio that begins with CRASH, and hangs on HANG."""

import os
import signal
import sys

import av

from dejavox import limits
from dejavox.cli.main import main

_open = av.open


def _fragile_open(file, *arguments, **options):
    if file.getvalue().startswith(b"CRASH"):
        os.kill(os.getpid(), signal.SIGSEGV)
    while file.getvalue().startswith(b"HANG"):
        pass
    return _open(file, *arguments, **options)


# At the top level, so that the decoding child does it too.
av.open, limits.MAX_CPU_SECONDS = _fragile_open, 3
limits.MAX_WALL_SECONDS, limits.MAX_MODEL_SECONDS = 10, 5

if __name__ == "__main__":
    sys.exit(main())
