"""The steps in docs/data.md."""

import re
import shutil

from tests.support import ROOT, wait_for
from tests.support.speech import probes, record, voice


def test_erasing_everything_and_starting_again_with_a_new_secret(deployment):
    attack = [record(x) for x in probes(voice(1), 3)]
    worker = deployment.start("--partitions", 2, state="state", DEJAVOX_SECRET="old").ready()
    deployment.send(attack[:2], partitions=2)
    deployment.settle()
    worker.stop()

    pattern = re.search(r"--delete --topic '(.+)'", (ROOT / "docs/data.md").read_text())[1]
    private = re.compile(pattern.replace("dejavox", deployment.name))

    def matching():
        return list(filter(private.fullmatch, deployment.admin.list_topics(timeout=30).topics))

    assert len(matching()) == 5
    for done in deployment.admin.delete_topics(matching()).values():
        done.result()
    wait_for(lambda: not matching(), "the topics to go")
    shutil.rmtree(worker.state)

    deployment.start("--partitions", 2, state="state", DEJAVOX_SECRET="new").ready()
    deployment.send(attack[2:], partitions=2)
    deployment.settle()
    assert not deployment.read("alerts")
    deployment.send([record(x) for x in probes(voice(1), 2, seed=1)], partitions=2)
    deployment.settle()
    assert [alert["count"] for alert in deployment.read("alerts")] == [3]
