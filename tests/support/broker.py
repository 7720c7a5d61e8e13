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
    replication = 1

    def __init__(self, folder, properties=None, format_options=(), controller=None, java=()):
        """`properties` override the defaults, and may hold `{port}` and `{controller}`.

        `java` has more options for Java. Classes that are in `folder` can be loaded.
        """
        self.folder, self._process = folder, None
        port, controller = free_port(), controller or free_port()
        self.address = f"127.0.0.1:{port}"
        self._java = [
            "java",
            "-XX:TieredStopAtLevel=1",
            "-XX:+UseSerialGC",
            "-Xmx768m",
            *java,
            "-cp",
            f"{jars()}:{folder}",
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
        self.launch()
        wait_for(self._answers, "the broker")
        return self

    def launch(self):
        with (self.folder / "broker.log").open("ab") as log:
            command = [*self._java, "kafka.Kafka", self._config]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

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


class Cluster:
    """Three brokers, with three replicas of everything. It starts and stops as one broker does."""

    replication = 3

    def __init__(self, folder):
        self.folder, self.nodes = folder, {}
        controllers = {node: free_port() for node in (1, 2, 3)}
        voters = ",".join(f"{node}@127.0.0.1:{port}" for node, port in controllers.items())
        for node, port in controllers.items():
            properties = {"node.id": node, "controller.quorum.voters": voters}
            properties["offsets.topic.replication.factor"] = 3
            (folder / f"node-{node}").mkdir()
            self.nodes[node] = Broker(folder / f"node-{node}", properties, controller=port)
        self.address = ",".join(node.address for node in self.nodes.values())

    def start(self):
        """Starts the nodes that are down, and waits until every replica is in step."""
        for node in self.nodes.values():
            if not node._process:
                node.launch()
        wait_for(self._is_whole, "three brokers in step", 240)
        return self

    def stop(self):
        """A node cannot shut down in good order once the others have gone."""
        self.kill()

    def kill(self):
        for node in self.nodes.values():
            node.kill()

    def _is_whole(self):
        try:
            found = AdminClient({"bootstrap.servers": self.address, "log_level": 0}).list_topics(
                timeout=2
            )
        except KafkaException:
            return False
        partitions = (p for topic in found.topics.values() for p in topic.partitions.values())
        return len(found.brokers) == 3 and all(len(p.isrs) == len(p.replicas) for p in partitions)
