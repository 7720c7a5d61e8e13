"""The route to a SIEM: the alerts topic, through rsyslog's Kafka input, into OpenSearch."""

import shutil
import subprocess
from contextlib import closing

import pytest

from dejavox.cli.main import main
from dejavox_schemas.finding import Kind, Severity
from tests.integration.findings import HOSTILE, NOW_MS, finding, line, member
from tests.integration.opensearch import opensearch
from tests.support import ROOT, need, wait_for
from tests.support.deployment import Deployment

# Text that looks like a date comes first: it would fix its field's type in a careless index.
FINDINGS = [
    finding(
        [member(0, id="2026-05-04", speaker="2026-05-04", accepted=True, score=0.75)],
        kind=Kind.REPLAY,
        alert_id="a",
    ),
    finding(alert_id="b"),
    finding([member(n, id="i" * 400) for n in range(5, 25)], severity=Severity.LOW, alert_id="c"),
]


@pytest.fixture(scope="module")
def relayed(broker, tmp_path_factory):
    """What was on the topic, and the lines that rsyslog wrote with the shipped configuration."""
    need(shutil.which("rsyslogd"), "rsyslog with its Kafka input")
    folder = tmp_path_factory.mktemp("rsyslog")
    with closing(Deployment(broker, folder)) as deployment:
        topic, output = f"{deployment.name}.alerts", folder / "alerts.log"
        assert main(["topics", "create", *deployment.flags, "--partitions", "1"]) == 0
        assert main(["alerts", "--test", *deployment.flags[:4]]) == 0
        for value in (line(f, format) for format in ("ocsf", "ecs", "cef") for f in FINDINGS):
            deployment.producer.produce(topic, value)
        assert deployment.producer.flush(60) == 0
        sent = deployment.values(topic)
    config = (ROOT / "deploy/rsyslog.conf").read_text().replace("localhost:9092", broker.address)
    config = config.replace("/var/log/dejavox/alerts.log", str(output))
    (folder / "rsyslog.conf").write_text(config.replace("dejavox.alerts", topic))
    rsyslog = subprocess.Popen(["rsyslogd", "-n", "-f", folder / "rsyslog.conf", "-i", "NONE"])
    try:
        wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") >= len(sent), "lines")
    finally:
        rsyslog.kill()
        rsyslog.wait()
    return sent, output.read_bytes().splitlines()


def test_rsyslog_relays_every_format_byte_for_byte(relayed):
    sent, lines = relayed
    assert (len(sent), lines) == (10, sent)
    assert max(map(len, sent)) > 9_000


def test_opensearch_indexes_every_alert_and_answers_an_analyst(relayed):
    with opensearch() as request:
        template = (ROOT / "deploy/opensearch-template.json").read_bytes()
        request("PUT", "/_index_template/dejavox", template)
        documents = [b'{"index": {}}\n' + line + b"\n" for line in relayed[1] if line[:1] == b"{"]
        answer = request("POST", "/dejavox-alerts/_bulk?refresh=true", b"".join(documents))
        assert [item["index"].get("error") for item in answer["items"]] == [None] * 7

        def found(*conditions):
            query = {"query": {"bool": {"filter": conditions}}}
            hits = [h["_source"] for h in request("POST", "/_search", query)["hits"]["hits"]]
            return sorted(h["event"]["id"] if "ecs" in h else h["metadata"]["uid"] for h in hits)

        network = {"term": {"evidences.src_endpoint.ip": "203.0.113.0/24"}}
        assert found(network, {"range": {"severity_id": {"gte": 4}}}) == ["a", "b"]
        assert found({"term": {"evidences.user.uid": HOSTILE}}) == ["b"]
        for members in ("evidences.data", "dejavox.members"):
            high = {"range": {f"{members}.score": {"gt": 0.7}}}
            assert found({"term": {f"{members}.accepted": True}}, high) == ["a"]
        assert found({"term": {"evidences.data.call": "call-3"}}) == ["b"]
        assert "b" in found({"term": {"evidences.src_endpoint.uid": "+442079460000"}})
        assert found({"range": {"time": {"gte": NOW_MS, "lte": NOW_MS}}}) == ["a", "b", "c"]
        assert len(found({"term": {"finding_info.types": "test"}})) == 1
        ecs = {"term": {"related.ip": "2001:db8::/32"}}, {"term": {"event.kind": "alert"}}
        assert found(*ecs) == ["b"]
