"""The fixture of stored state. `python -m tests.embedded.stored_state` writes a new format's.

Once a format is released its fixture is never written again: later code must open it as it is.
"""

import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np

from dejavox import Detector
from dejavox.audio.decode import decode
from dejavox.demo import CLIPS
from dejavox_schemas.internal import FORMAT
from tests.support.speech import query

WRITTEN_MS = 1_750_000_000_000


def archive_of(version):
    return Path(__file__).with_name(f"state-format-{version}.zip")


def queries():
    """At rotating accounts, so they meet only if the hashes are what they were."""
    x = decode((CLIPS / "synthetic-target.opus").read_bytes())
    noise = np.random.RandomState(0).normal(0, 0.001, (11, len(x)))  # A stream that never changes.
    return [query(x + change, f"q{n}", speaker=f"victim-{n}") for n, change in enumerate(noise)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with (
            mock.patch("dejavox.runtime.detector.now_ms", lambda: WRITTEN_MS),
            Detector(state=folder) as detector,
        ):
            for each in queries()[:4]:
                detector.check(each)
        with zipfile.ZipFile(archive_of(FORMAT), "x", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path(folder).rglob("*")):
                if path.is_file() and not path.name.lower().startswith(("log", "lock")):
                    archive.write(path, path.relative_to(folder))
