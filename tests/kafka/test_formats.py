"""The deployment's facts say which format its state has."""

import orjson

from dejavox.settings import Settings
from dejavox.state.deployment import Deployment
from tests.support.deployment import dejavox


def test_format_1_is_migrated_once_and_a_later_format_is_refused(deployment):
    topic = deployment.private("deployment")

    def add_facts(facts):
        deployment.producer.produce(topic, orjson.dumps(facts), partition=0)
        assert deployment.producer.flush(60) == 0

    assert dejavox("topics", "create", *deployment.flags, "--partitions", 2).returncode == 0
    facts = orjson.loads(Deployment.new(Settings(), partitions=2).to_json())
    add_facts(facts | {"format": 1})
    for _ in range(2):
        assert deployment.start(state="state").ready().stop() == 0
    stored = [orjson.loads(value) for value in deployment.values(topic)]
    assert stored == [facts | {"format": 1}, facts | {"format": 2}]

    add_facts(facts | {"format": 3})
    refused = dejavox("run", *deployment.flags, "--state", deployment.folder / "state")
    assert refused.returncode == 2
    assert "upgrade Dejavox" in refused.stderr
