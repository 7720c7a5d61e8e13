"""The Python API gives the verdicts that a worker publishes, whatever its callback does."""

import contextlib

import orjson
import pytest

from dejavox import DejavoxError, Detector
from dejavox.runtime.topology import Stream
from tests.driver.driver import INPUTS, Driver
from tests.support.speech import T0, probes, query, record, voice

COPIES = probes(voice(1), 70)
QUERIES = [query(x, f"p{n}", time=T0 + n, speaker="v") for n, x in enumerate(COPIES)]


def failing(alert):
    raise OSError("the SIEM is away")


def test_on_kafka_a_redelivered_probe_counts_once_and_stays_flagged():
    driver = Driver()
    records = [record(x, f"p{n}", time=T0 + n, speaker="v") for n, x in enumerate(COPIES[:4])]
    driver.send(2 * records)
    driver.settle()
    driver.broker.committed.clear()
    for tp in INPUTS:
        driver.redeliver(tp)
    driver.wait(0)
    driver.wait(10**6)
    opened, closed = driver.read(Stream.ALERTS)
    assert closed["count"] == 4
    flagged = sorted((v["id"], v["campaign"]) for v in driver.read(Stream.FLAGGED))
    assert flagged == [(f"p{n}", opened["finding_info"]["uid"]) for n in range(4)]


def test_a_redelivered_probe_keeps_its_campaign_even_once_a_flood_has_evicted_it():
    with Detector() as detector:
        assert detector.check(QUERIES[0]).campaign is detector.check(QUERIES[0]).campaign is None
        *_, last = map(detector.check, QUERIES[1:])
        again = {(v.verdict, v.campaign) for v in map(detector.check, QUERIES)}
    assert last.campaign
    assert again == {("duplicate", last.campaign)}


def test_each_redelivered_replay_keeps_its_campaign():
    replays = [query(COPIES[0], f"r{n}", time=T0 + 1000 * n, speaker="v") for n in range(40)]
    with Detector() as detector:
        *_, last = map(detector.check, replays)
        assert {detector.check(replay).campaign for replay in replays} == {last.campaign}
    assert "40 times" in last.reason


def test_queries_are_clustered_and_answered_while_the_callback_keeps_failing():
    alerts, is_away = [], True

    def on_alert(alert):
        (failing if is_away else alerts.append)(alert)

    with Detector(on_alert=on_alert) as detector:
        assert [detector.check(each).verdict for each in QUERIES[:2]] == 2 * ["clear"]
        with pytest.raises(OSError, match="away"):
            detector.check(QUERIES[2])
        verdicts = [detector.check(each).verdict for each in QUERIES[3:12]]
        is_away = False
    assert verdicts == 7 * ["suspect"] + 2 * ["adversarial"]
    assert [orjson.loads(alert)["count"] for alert in alerts] == [3, 11, 12]


def test_alerts_that_the_callback_refused_are_offered_to_the_next_run(tmp_path):
    with pytest.raises(OSError, match="away"), Detector(state=tmp_path, on_alert=failing) as first:
        for each in QUERIES[:11]:
            with contextlib.suppress(OSError):
                first.check(each)
    for expected in ([3, 11], []):
        alerts = []
        Detector(state=tmp_path, on_alert=alerts.append).close()
        assert [orjson.loads(alert)["count"] for alert in alerts] == expected


def test_the_callback_may_use_its_detector():
    seen = []

    def on_alert(alert):
        seen.append((orjson.loads(alert)["count"], detector.allowed))
        if len(seen) == 1:
            seen.append([detector.check(each).verdict for each in QUERIES[3:11]][-1])
            with pytest.raises(DejavoxError, match="its own on_alert"):
                detector.close()

    with Detector(on_alert=on_alert) as detector:
        for each in QUERIES[:3]:
            detector.check(each)
        assert seen == [(3, {}), "adversarial", (11, {})]
