"""A decision that comes in an event of its own counts as an inline one does, in any order."""

import numpy as np
import orjson
import pytest

from dejavox import Detector
from dejavox.audio import effects
from dejavox.runtime.topology import Stream
from tests.driver.driver import STATEFUL, Driver
from tests.driver.outcome import outcome
from tests.support.deployment import dejavox
from tests.support.speech import HOUR, T0, probes, query, record, voice

RNG = np.random.default_rng(0)
PROMPT = voice(7, 1.5)


def after_the_prompt(n):
    return effects.noise(np.concatenate([PROMPT, voice(100 + n, 3)]), 40, RNG)


# Each is a list of audio, account and decision, and then what the SIEM should be left with.
STORIES = {
    "a breakthrough": (
        [(x, "v", n == 3) for n, x in enumerate(probes(voice(1), 4))],
        [("probing", "Critical")],
    ),
    "an accepted replay": (2 * [(voice(2), "v", True)], [("replay", "Critical")]),
    "rejected probes behind a prompt": (
        [(after_the_prompt(n), f"v{n}", False) for n in range(20)],
        [("background", "Low"), ("probing", "High")],
    ),
    "a search with new speech for each query": (
        [(voice(200 + n, 1), "v", n == 31) for n in range(32)],
        [("failed-attempts", "Critical")],
    ),
    "an accepted customer who hears a prompt": (
        [(after_the_prompt(n), "a", True) for n in range(4)],
        [],
    ),
}


def events(story, *, inline):
    for n, (x, speaker, accepted) in enumerate(story):
        fields = {"time": T0 + n * 900, "speaker": speaker, "call": f"c{n}"}
        yield record(x, f"q{n}", **fields, **({"accepted": accepted} if inline else {}))
        if not inline:
            yield orjson.dumps({"id": f"q{n}", "accepted": accepted, "score": n / 20})


def left_with(alerts):
    return sorted((kind, severity) for _, kind, severity, _ in outcome(list(alerts)))


@pytest.mark.parametrize("name", STORIES)
@pytest.mark.parametrize("order", ["inline", "after", "before"])
def test_a_late_decision_counts_as_an_inline_one(name, order):
    story, expected = STORIES[name]
    sent, driver = list(events(story, inline=order == "inline")), Driver()
    if order == "before":
        sent[::2], sent[1::2] = sent[1::2], sent[::2]
    for value in sent:
        driver.send([value])
        driver.settle()
    driver.wait(26 * HOUR)
    assert left_with(driver.read(Stream.ALERTS)) == expected
    assert driver.lone_results == 0


@pytest.mark.parametrize("name", ["a breakthrough", "an accepted replay"])
def test_results_survive_any_schedule(name):
    story, expected = STORIES[name]
    sent = list(events(story, inline=False))
    for seed in range(40):
        driver = Driver(seed)
        driver.send(driver.random.sample(sent, len(sent)) + driver.random.sample(sent, 2))
        driver.disturb(steps=300, within_s=HOUR)
        driver.settle()
        driver.wait(26 * HOUR)
        driver.wait(26 * HOUR)
        assert left_with(driver.read(Stream.ALERTS)) == expected, f"schedule {seed} disagrees"


def test_a_finding_that_only_the_missing_acceptances_opened_closes_when_they_come():
    story, _ = STORIES["an accepted customer who hears a prompt"]
    sent, driver = list(events(story, inline=False)), Driver()
    for value in (*sent[::2], *sent[1::2]):
        driver.send([value])
        driver.settle()
    opened, closed = driver.read(Stream.ALERTS)
    assert (opened["activity_name"], closed["activity_name"]) == ("Create", "Close")
    assert "the verifier accepted these callers" in closed["message"]


def test_honest_results_stay_off_the_campaign_partition_and_lone_ones_are_counted():
    driver = Driver()
    driver.send(events([(voice(n), f"a{n}", True) for n in range(20, 30)], inline=False))
    driver.send([b'{"id": "nobody", "accepted": true}'])
    driver.settle()
    on_matches = [tp for tp in STATEFUL if tp.topic == Stream.MATCHES and driver.broker.logs[tp]]
    assert on_matches == []
    driver.wait(26 * HOUR)
    assert driver.lone_results == 1


def test_a_result_for_one_tenant_decides_nothing_in_another():
    with Detector() as detector:
        for n, x in enumerate(probes(voice(1), 4)):
            detector.check(query(x, f"q{n}", tenant="north", speaker="v", accepted=n and None))
        detector.add_result("q3", True, tenant="south")
        assert detector.check(query(probes(voice(1), 5)[4], tenant="north")).verdict == "suspect"


def test_the_python_api_and_scan_take_late_results(tmp_path):
    (story, _), alerts = STORIES["a breakthrough"], []
    with Detector(on_alert=alerts.append) as detector:
        for n, (x, speaker, accepted) in enumerate(story):
            detector.check(query(x, f"q{n}", time=T0 + n, speaker=speaker))
            detector.add_result(f"q{n}", "MATCH" if accepted else "NO_MATCH", 0.5)
    assert left_with(map(orjson.loads, alerts)) == [("probing", "Critical")]

    config = tmp_path / "dejavox.toml"
    config.write_text('[results.fields]\nid = "request"\n[results.filter]\ntype = "result"\n')
    lines = [
        line.replace(b'{"id"', b'{"type":"result","request"')
        for line in events(story, inline=False)
    ]
    lines.append(b'{"type": "result", "request": "nobody", "accepted": false}')
    scanned = dejavox("scan", "-", "--config", config, stdin=b"\n".join(lines).decode())
    assert left_with(map(orjson.loads, scanned.stdout.splitlines())) == [("probing", "Critical")]
    assert "1 results met no query" in scanned.stderr
