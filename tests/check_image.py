"""Builds the Dockerfile with buildah, on a base from debootstrap, and runs a worker in the image.

It needs root and takes some minutes, so it is not collected with the rest. Run it by name.
"""

import os
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.deploy.chart import rendered, variables_of
from tests.support import ROOT, need, wait_for
from tests.support.alerts import latest
from tests.support.deployment import WorkerProcess, dejavox

_BUNDLE = "etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The start of a command that runs a program in a container of the image."""
    need(shutil.which("buildah") and shutil.which("debootstrap"), "buildah and debootstrap")
    need(os.geteuid() == 0, "root")
    folder = tmp_path_factory.mktemp("image")
    buildah = ["buildah", "--root", folder / "store", "--runroot", folder / "run"]
    buildah += ["--storage-driver", "vfs"]

    def ask(*arguments):
        return subprocess.check_output([*buildah, *arguments], text=True).strip()

    base = ask("from", "scratch")
    system = Path(ask("mount", base))
    packages = "--include=python3-venv,python-is-python3,ca-certificates"
    subprocess.check_output(["debootstrap", "--variant=minbase", packages, "bookworm", system])
    # This machine may reach PyPI through a proxy that has its own authority.
    shutil.copy(ssl.get_default_verify_paths().cafile or f"/{_BUNDLE}", system / _BUNDLE)
    ask("config", "--env", f"PIP_CERT=/{_BUNDLE}", "--env", f"PATH={os.defpath}:/usr/sbin", base)
    ask("commit", base, "base")
    isolated = ["--isolation", "chroot"]
    ask("build", *isolated, "--pull-never", "--build-arg", "BASE=base", "--tag", "dejavox", ROOT)
    container = ask("from", "--pull-never", "dejavox")
    yield lambda *flags: [*buildah, "run", *isolated, *map(str, flags), container, "--"]
    shutil.rmtree(folder)


def test_the_demo_runs_and_not_as_root(run):
    said = subprocess.check_output([*run(), "sh", "-c", "id -u && dejavox demo"], text=True)
    assert said.startswith("10001\n")
    assert "The attack was caught" in said


def test_the_charts_worker_runs_in_it_and_compiles_nothing(run, deployment, tmp_path):
    settings = f'name = "{deployment.name}"\ntopic = "{deployment.topic}"\npartitions = 2'
    objects = rendered({"broker": deployment.broker.address, "settings": settings})
    pod = objects["StatefulSet", "dejavox-worker"]["spec"]["template"]["spec"]
    (init,), (container,) = pod["initContainers"], pod["containers"]
    flags = []
    for mount in container["volumeMounts"]:
        (volume := tmp_path / mount["name"]).mkdir()
        os.chown(volume, 10001, 10001)
        flags += ["--volume", f"{volume}:{mount['mountPath']}"]
    for name, text in objects["ConfigMap", "dejavox"]["data"].items():
        (tmp_path / "settings" / name).write_text(text)
    secret = {"DEJAVOX_SECRET": "a secret for tests", "NUMBA_DEBUG_CACHE": "1"}
    for name, value in (variables_of(container, secret) | {"PYTHONUNBUFFERED": "1"}).items():
        flags += ["--env", f"{name}={value}"]
    subprocess.run([*run(*flags), *init["command"]], check=True)

    # The harness adds `--state` and `--listen`. The shell puts the chart's volume back.
    script = 'exec dejavox "$@" --state /var/lib/dejavox'
    command = [*run(*flags), "sh", "-c", script, "sh", *container["args"]]
    worker = WorkerProcess(command, tmp_path / "unused", {})
    deployment.workers.append(worker.ready())
    dejavox("send", "-", *deployment.flags, stdin=dejavox("demo", "--emit").stdout)
    deployment.settle()
    assert [found["severity"] for found in latest(deployment.read("alerts"))] == ["Critical"]
    assert "data loaded" in worker.log
    assert "data saved" not in worker.log
    worker.stop()
    wait_for(lambda: worker.get("/healthz")[0] is None, "the worker to stop")
