"""State that the real earlier release wrote opens whole."""

import shutil

import orjson
import pytest

from tests.support import wait_for
from tests.support.alerts import latest
from tests.support.deployment import dejavox
from tests.support.release import earlier_release
from tests.support.speech import probes, record, voice


def attack(seed, name, count, rotating=False):
    return [
        record(x, f"{name}-{n}", tenant=name, speaker=f"account-{n * rotating}", call="one")
        for n, x in enumerate(probes(voice(seed), count))
    ]


OPEN, SHORT, ROTATING = attack(1, "open", 11), attack(2, "short", 3), attack(3, "far", 3, True)
SILENT = [record(voice(9)[:n] * 0, f"s{n}", tenant="mute", speaker="m") for n in range(9000, 9030)]
BEFORE = [*OPEN[:4], *SHORT[:2], *ROTATING[:2], *SILENT[:29]]
AFTER = [*OPEN[3:], SHORT[2], ROTATING[2], SILENT[29]]


def assert_all_go_on(before, after):
    (opened,) = before
    now = {alert["metadata"]["tenant_uid"]: alert for alert in latest(after)}
    counts = {name: alert["count"] for name, alert in now.items()}
    assert counts == {"open": 11, "short": 3, "far": 3, "mute": 30}
    assert now["open"]["finding_info"]["uid"] == opened["finding_info"]["uid"]


def holds_an_account(folder):
    return any(b"account-" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_folder(tmp_path):
    def scan(records, **variables):
        stdin = b"\n".join(records).decode()
        done = dejavox("scan", "-", "--state", tmp_path, stdin=stdin, **variables)
        return [orjson.loads(line) for line in done.stdout.splitlines()]

    before = scan(BEFORE, **earlier_release())
    assert holds_an_account(tmp_path)
    assert_all_go_on(before, scan(AFTER))
    assert not holds_an_account(tmp_path)


@pytest.mark.parametrize("loses_its_disk", [True, False])
def test_a_deployment(deployment, loses_its_disk):
    old = deployment.start("--partitions", 2, state="state", **earlier_release()).ready()
    deployment.send(BEFORE, partitions=2)
    deployment.settle()
    before = deployment.read("alerts")
    if loses_its_disk:
        new = deployment.start(state="elsewhere")
        wait_for(lambda: "workers of the earlier release are still" in new.log, "the advice")
        assert (new.get("/healthz")[0], new.get("/readyz")[0]) == (200, 503)
    assert old.stop() == 0
    if loses_its_disk:
        shutil.rmtree(old.state)
    else:
        # As if the earlier release had stopped with every private record still unread.
        deployment.rewind("postings", "matches")
        refused = dejavox("run", *deployment.flags, "--window", "1h", "--state", old.state)
        assert (refused.returncode, "dejavox topics change" in refused.stderr) == (2, True)
        new = deployment.start(state="state")
    new.ready()

    # An unsealed record is believed only if it is from before the upgrade.
    unsealed = deployment.values(deployment.private("matches"))[0]
    deployment.producer.produce(deployment.private("matches"), unsealed, partition=0)
    deployment.send(AFTER, partitions=2)
    deployment.settle()
    wait_for(lambda: len(latest(deployment.read("alerts"))) == 4, "the findings")
    assert_all_go_on(before, deployment.read("alerts"))
    assert new.metric("dejavox_untrusted_records_total") == 1
    assert new.stop() == 0
    assert not holds_an_account(new.state)


def test_a_later_format_and_a_short_secret_are_refused(deployment):
    run = ("run", *deployment.flags, "--state", deployment.folder / "state")
    refused = dejavox(*run, DEJAVOX_SECRET="hunter2")
    assert (refused.returncode, "12 characters or more" in refused.stderr) == (2, True)
    assert dejavox("topics", "create", *deployment.flags, "--partitions", 1).returncode == 0
    deployment.producer.produce(deployment.private("deployment"), b'{"format": 4}', partition=0)
    assert deployment.producer.flush(60) == 0
    refused = dejavox(*run)
    assert (refused.returncode, "upgrade Dejavox" in refused.stderr) == (2, True)
