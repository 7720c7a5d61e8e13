"""docker-compose.yml with no Docker: its syntax, and its services' commands run directly."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import orjson
import pytest

from tests.support import ROOT, need
from tests.support.alerts import latest
from tests.support.broker import Broker, free_port
from tests.support.deployment import Deployment, dejavox, environment


@pytest.fixture(scope="module")
def services():
    need(shutil.which("docker-compose"), "docker-compose")
    config = subprocess.check_output(["docker-compose", "config", "--format", "json"], cwd=ROOT)
    return orjson.loads(config)["services"]


def test_ports_are_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [port["host_ip"] for port in ports] == 3 * ["127.0.0.1"]


def test_its_commands_give_the_demos_finding(services, tmp_path):
    """The broker has the file's settings, with loopback for its addresses."""
    inside = free_port()
    properties = {
        name.removeprefix("KAFKA_").lower().replace("_", "."): (
            value.replace("://:", "://kafka:")
            .replace("kafka:", "127.0.0.1:")
            .replace(":19092", f":{inside}")
            .replace(":9092", ":{port}")
            .replace(":9093", ":{controller}")
        )
        for name, value in services["kafka"]["environment"].items()
        if name != "KAFKA_LOG_DIRS"
    }
    broker = Broker(tmp_path, properties).start()
    deployment = Deployment(broker, tmp_path, "dejavox", "voice.queries")
    try:
        # The harness gives each worker a `--listen` on loopback, which overrides the file's.
        workers = [deployment.start(*services[f"worker-{n}"]["command"][1:]) for n in (1, 2)]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        producer = [*services["producer"]["entrypoint"], *services["producer"]["command"]]
        subprocess.run(
            producer, env=environment(DEJAVOX_BROKER=f"127.0.0.1:{inside}", PATH=path), check=True
        )
        deployment.shared_by(workers)
        deployment.settle()
        shown = dejavox("alerts", "--no-follow", "--broker", broker.address).stdout
        findings = latest(deployment.read("alerts"))
    finally:
        deployment.close()
        broker.kill()
    # Parts of the attack may open findings of their own, which close when they merge.
    assert [finding["severity"] for finding in findings] == ["Critical"]
    assert "critical" in shown
    assert "altered copies of one recording" in shown
