"""The steps in docs/data.md."""

import re
import shutil

from tests.support import ROOT, wait_for
from tests.support.alerts import assert_valid_ocsf
from tests.support.deployment import dejavox
from tests.support.speech import probes, record, voice


def uids(deployment, activity):
    alerts = deployment.read("alerts")
    return sorted(a["finding_info"]["uid"] for a in alerts if a["activity_name"] == activity)


def test_erasing_everything_and_starting_again_with_a_new_secret(deployment):
    def start(secret):
        return deployment.start("--partitions", 2, state="state", DEJAVOX_SECRET=secret).ready()

    def send(copies):
        deployment.send([record(x, speaker="v") for x in copies], partitions=2)
        deployment.settle()

    def close_findings():
        where = ("--broker", deployment.broker.address, "--name", deployment.name)
        return dejavox("close-findings", *where, DEJAVOX_SECRET="the old secret")

    def assert_closes(count):
        closing = close_findings()
        assert closing.returncode == 0, closing.stderr
        assert f"Findings closed: {count}." in closing.stderr
        assert uids(deployment, "Close") == uids(deployment, "Create")

    worker, unfinished = start("the old secret"), probes(voice(1), 5)
    send([*unfinished[:2], *probes(voice(2), 3), *probes(voice(3), 3)])
    refused = close_findings()
    assert refused.returncode == 2
    assert "still has running workers" in refused.stderr
    assert (len(uids(deployment, "Create")), uids(deployment, "Close")) == (2, [])

    assert worker.stop() == 0
    assert_closes(2)
    alerts = deployment.read("alerts")
    for alert in alerts:
        assert_valid_ocsf(alert)
    assert_closes(0)
    assert deployment.read("alerts") == alerts

    # A worker's folder still has those findings open, until it reads the changelog.
    worker = start("the old secret")
    send(probes(voice(4), 3))
    assert wait_for(lambda: worker.metric("dejavox_open_findings"), "a tick") == 1
    assert worker.stop() == 0
    assert len(uids(deployment, "Close")) == 2
    assert_closes(1)

    pattern = re.search(r"--delete --topic '(.+)'", (ROOT / "docs/data.md").read_text())[1]
    private = re.compile(pattern.replace("dejavox", deployment.name))

    def matching():
        return list(filter(private.fullmatch, deployment.admin.list_topics(timeout=30).topics))

    assert len(matching()) == 6
    for done in deployment.admin.delete_topics(matching()).values():
        done.result()
    wait_for(lambda: not matching(), "the topics to go")
    shutil.rmtree(worker.state)

    created = dejavox("topics", "create", *deployment.flags, "--partitions", 2)
    assert created.returncode == 0, created.stderr
    assert len(matching()) == 6

    # The third copy would open a finding if the first two were remembered.
    earlier = len(deployment.read("alerts"))
    start("the new secret")
    send(unfinished[2:3])
    assert not deployment.read("alerts")[earlier:]
    send(unfinished[3:])
    assert [alert["count"] for alert in deployment.read("alerts")[earlier:]] == [3]
