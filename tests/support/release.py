"""Each earlier release itself, from the repository's history."""

import io
import os
import subprocess
import tarfile

import pytest
from filelock import FileLock

from tests.support import ROOT

RELEASES = {"0.1.0": "49e6134", "0.2.0": "f1724e1"}


def earlier_release(version):
    """The variables that make `python -m dejavox` run that release."""
    commit = RELEASES[version]
    folder = ROOT / ".cache" / f"release-{commit}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
            if archive.returncode:
                pytest.skip("needs the repository's history, for the earlier release")
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
                files.extractall(folder.with_suffix(".part"), filter="data")
            folder.with_suffix(".part").rename(folder)
    packages = (str(folder / name) for name in ("src", "schemas", "streams", "agents"))
    return {"PYTHONPATH": os.pathsep.join(packages)}
