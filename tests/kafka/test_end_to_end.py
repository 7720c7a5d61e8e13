import orjson
import pytest

from tests.support.alerts import assert_valid_ocsf, latest, members
from tests.support.deployment import dejavox
from tests.support.speech import probes, real, record

SECRET = "a secret of the tests"


@pytest.mark.parametrize(
    ("profile", "callers", "attack"), [("default", 120, 18), ("paper", 20, 20)]
)
def test_one_attack_over_accounts_and_partitions_is_one_finding(
    deployment, tmp_path, profile, callers, attack
):
    workers = [deployment.start("--profile", profile, DEJAVOX_SECRET=SECRET) for _ in range(2)]
    stolen, *genuine = [x[:48_000] for x in real("sentences", callers + 1)]
    records = [
        record(x, f"genuine-{n}", speaker=f"customer-{n % 9}") for n, x in enumerate(genuine)
    ]
    for n, x in enumerate(probes(stolen, attack)):
        probe = record(x, f"probe-{n}", speaker=f"victim-{n % 5}", source=f"203.0.113.{n}")
        records.insert(n * 3 % len(records), probe)
    records.insert(7, b"not a query")
    deployment.shared_by(workers)

    deployment.send(records, partitions=12)
    deployment.settle()

    alerts = deployment.read("alerts")
    for alert in alerts:
        assert_valid_ocsf(alert)
    (finding,) = latest(alerts)
    assert (finding["severity"], finding["is_alert"]) == ("High", True)
    assert len({evidence["data"]["partition"] for evidence in finding["evidences"]}) > 2
    assert finding["unmapped"]["accounts"] > 2
    flagged = {verdict["id"] for verdict in deployment.read("flagged")}
    # The paper's one hash puts a few of an attack's queries in other buckets.
    assert flagged <= {f"probe-{n}" for n in range(attack)}
    assert len(flagged) == attack or profile == "paper"
    (letter,) = deployment.read("dead-letters")
    assert letter.pop("reason").startswith("record is not valid JSON")
    assert letter == {"topic": deployment.topic, "partition": 7, "offset": 0}
    assert all(w.metric("dejavox_records_total", outcome="scored") for w in workers)

    (tmp_path / "same.jsonl").write_bytes(b"\n".join(records))
    scanned = dejavox("scan", tmp_path / "same.jsonl", "--profile", profile, DEJAVOX_SECRET=SECRET)
    (embedded,) = latest([orjson.loads(line) for line in scanned.stdout.splitlines()])
    assert (members(embedded), embedded["severity"]) == (flagged, finding["severity"])
    assert [worker.stop() for worker in workers] == [0, 0]
