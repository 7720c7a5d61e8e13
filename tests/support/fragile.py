"""`dejavox` with a decoder that crashes on any audio that begins with CRASH."""

import os
import signal
import sys

import av

from dejavox.cli.main import main

_open = av.open


def _fragile_open(file, *arguments, **options):
    if file.getvalue().startswith(b"CRASH"):
        os.kill(os.getpid(), signal.SIGSEGV)
    return _open(file, *arguments, **options)


av.open = _fragile_open  # At the top level, so that the decoding child does it too.

if __name__ == "__main__":
    sys.exit(main())
