"""The wheel, and a git URL, each install outside the checkout and work.

It downloads every dependency again, so it is not collected with the rest: `.ci/run` names it.
"""

import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.alerts import latest
from tests.support.deployment import environment


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_detects(venv, deployment, tmp_path, source):
    def run(program, *arguments, **options):
        command = [venv / "bin" / program, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment(), capture_output=True, **options
        )

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("pip", "wheel", "--no-deps", ROOT, check=True)
        (target,) = tmp_path.glob("*.whl")
    run("pip", "uninstall", "--yes", "dejavox", check=True)
    # With no constraints: a user's installer has none.
    run("pip", "install", "--no-compile", target, check=True)

    queries = run("dejavox", "demo", "--emit", check=True).stdout
    scanned = run("dejavox", "scan", "-", input=queries)
    assert scanned.returncode == 1, scanned.stderr
    assert (
        b"pip install '.["
        in run("dejavox", "calibrate", ".", "--model", "resemblyzer", "--out", "x").stderr
    )

    deployment.start("--partitions", 2, program=[venv / "bin" / "dejavox"]).ready()
    run("dejavox", "send", "-", *deployment.flags, input=queries, check=True)
    deployment.settle()
    assert [found["severity"] for found in latest(deployment.read("alerts"))] == ["Critical"]
