"""Apache Kafka on loopback, from its jars, with no Docker."""

import shutil
import socket
import subprocess
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from filelock import FileLock

from tests.support import ROOT, need, wait_for

_JARS = ROOT / ".cache" / "kafka"


def jars():
    need(shutil.which("java"), "Java 17 or later, to run Kafka")
    with FileLock(_JARS.with_suffix(".lock")):
        if not _JARS.is_dir():
            need(shutil.which("mvn"), "Maven, to fetch Kafka")
            draft, pom = _JARS.with_suffix(".part"), Path(__file__).with_name("kafka-pom.xml")
            fetch = ["dependency:copy-dependencies", f"-DoutputDirectory={draft}"]
            subprocess.run(["mvn", "-q", "-B", "-f", pom, *fetch], check=True)
            draft.rename(_JARS)
    return f"{_JARS}/*"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Broker:
    def __init__(self, folder, properties=None, format_options=()):
        """`properties` override the defaults, and may hold `{port}` and `{controller}`."""
        self.folder, self._process = folder, None
        port, controller = free_port(), free_port()
        self.address = f"127.0.0.1:{port}"
        self._java = [
            "java",
            "-XX:TieredStopAtLevel=1",
            "-XX:+UseSerialGC",
            "-Xmx768m",
            "-cp",
            jars(),
        ]
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": "1@127.0.0.1:{controller}",
            "listeners": "PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}",
            "controller.listener.names": "CONTROLLER",
            "log.dirs": folder / "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            "auto.create.topics.enable": "false",
            "log.retention.check.interval.ms": 1000,
            "log.initial.task.delay.ms": 1000,
            "log.segment.delete.delay.ms": 100,
            "log.index.size.max.bytes": 65536,
            "log.cleaner.dedupe.buffer.size": 2**21,
            **(properties or {}),
        }
        self._config = folder / "server.properties"
        text = "".join(f"{key}={value}\n" for key, value in settings.items())
        self._config.write_text(text.format(port=port, controller=controller))
        storage = ["kafka.tools.StorageTool", "format", "-t", "dejavox-test-cluster-01"]
        subprocess.run(
            [*self._java, *storage, "-c", self._config, *format_options],
            check=True,
            capture_output=True,
        )

    def start(self):
        with (self.folder / "broker.log").open("ab") as log:
            command = [*self._java, "kafka.Kafka", self._config]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_for(self._answers, "the broker")
        return self

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait(60)
            self._process = None

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "broker.log").read_text()[-3000:]
        try:
            return (
                AdminClient({"bootstrap.servers": self.address, "log_level": 0})
                .list_topics(timeout=1)
                .brokers
            )
        except KafkaException:
            return None
