"""The engine keeps a query whole or not at all, and holds nothing in memory for ever."""

import gc

import orjson
import pytest
from msgspec.structs import replace

from dejavox import Detector
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.matches import Matches
from dejavox_schemas.internal import OneShotResult
from tests.detect.rules import traffic
from tests.support.embedded import START_MS, Run, fingerprint
from tests.support.speech import HOUR, probes, query, voice

QUERIES = [query(x, f"p{n}", speaker="v") for n, x in enumerate(probes(voice(1), 4))]


@pytest.mark.parametrize("has_folder", [False, True])
@pytest.mark.parametrize(("owner", "method"), [(Matches, "add"), (Findings, "update")])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_query_whose_stage_raises_leaves_no_trace(tmp_path, has_folder, owner, method, error):
    alerts, real = [], getattr(owner, method)

    def fail_afterwards(*arguments):
        real(*arguments)
        raise error

    with Detector(state=tmp_path if has_folder else None, on_alert=alerts.append) as detector:
        assert [detector.check(each).verdict for each in QUERIES[:2]] == ["clear", "clear"]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
            patch.setattr(owner, method, fail_afterwards)
            detector.check(QUERIES[2])
        assert detector.check(query(voice(2), speaker="other")).verdict == "clear"
        assert alerts == []
        again = detector.check(QUERIES[2])
        assert (again.verdict, again.count) == ("suspect", 3)
        assert [(a["activity_name"], a["count"]) for a in map(orjson.loads, alerts)] == [
            ("Create", 3)
        ]


def size_in_objects(root):
    seen, waiting = set(), [root]
    while waiting:
        if id(each := waiting.pop()) not in seen and not (callable(each) or each is gc):
            seen.add(id(each))
            waiting += gc.get_referents(each)
    return len(seen)


def test_withdrawn_findings_leave_nothing_in_memory():
    run, sizes = Run(), []
    for day, count in enumerate((5, 60)):
        for n in range(count):
            signs = traffic.phrase(traffic.new_rng())
            for at_s in (0, 400, 200):
                same = {
                    "audio_hash": n,
                    "attempt_id": -n % 2**64,
                    "time_ms": START_MS + 1000 * at_s,
                }
                run(traffic.filed(signs, f"a{day}-{n}", **same))
        run.tick((day + 1) * 60 * HOUR)
        run.tick((day + 1) * 60 * HOUR + 5)
        sizes.append(size_in_objects(run.engine))
    assert not run.alerts
    assert sizes[1] < sizes[0] + 20


def test_every_verdict_says_what_to_do_and_why():
    with Detector() as detector:

        def check(x, name=None, speaker="v", **fields):
            verdict = detector.check(query(x, name, speaker=speaker, **fields))
            return verdict.verdict, verdict.action, verdict.kind

        assert check(voice(2), "once") == ("clear", "proceed", None)
        assert check(voice(2), "once") == ("duplicate", "proceed", None)
        assert check(voice(2), speaker="b") == ("suspect", "step_up", "replay")
        assert check(voice(2), "once") == ("duplicate", "step_up", "replay")
        assert check(b"not audio") == ("rejected", "step_up", "unreadable")
        assert check(0 * voice(2)) == ("unscorable", "step_up", "no-speech")
        *_, last = (check(x, accepted=False) for x in probes(voice(1), 11))
        assert last == ("adversarial", "step_up", "probing")
        assert check(voice(3)) == ("suspect", "step_up", "account-under-attack")
        *_, last = (check(voice(50 + n, 0.8), speaker="c", accepted=False) for n in range(30))
        assert last == ("suspect", "step_up", "failed-attempts")
        assert check(voice(4), speaker="c") == ("suspect", "step_up", "account-under-attack")


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ("passed", ("clear", "proceed", None)),
        ("flagged", ("suspect", "step_up", "one-shot")),
        ("unknown speaker", ("clear", "proceed", "not-enrolled")),
        ("unchecked", ("clear", "step_up", "model-failed")),
    ],
)
def test_a_model_that_fails_lets_nobody_through_unchecked(outcome, expected):
    clip = fingerprint(voice(1), speaker="a")
    verdict = Run().check(replace(clip, one_shot=OneShotResult(clip.query, outcome, "why", 0.05)))
    assert (verdict.verdict, verdict.action, verdict.kind) == expected


def test_a_break_in_is_critical_when_every_query_gives_the_same_time():
    alerts = []
    with Detector(on_alert=alerts.append) as detector:
        for n, x in enumerate(probes(voice(1), 4)):
            detector.check(query(x, time=1_750_000_000, speaker="v", accepted=n == 3))
    assert orjson.loads(alerts[-1])["severity"] == "Critical"
