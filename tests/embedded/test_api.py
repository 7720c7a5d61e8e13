import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import orjson
import pytest

from dejavox import DejavoxError, Detector, Query, Verdict
from tests.support.alerts import assert_valid_ocsf
from tests.support.speech import probes, query, voice

COPIES = probes(voice(1), 12)


def test_a_verdict_for_each_query_and_valid_alerts():
    alerts = []
    with Detector(on_alert=alerts.append) as detector:
        verdicts = [
            detector.check(query(x, f"q{n}", speaker="v")) for n, x in enumerate(COPIES[:3])
        ]
    assert verdicts[0] == Verdict("q0", "clear")
    opened, closed = map(orjson.loads, alerts)
    assert_valid_ocsf(opened)
    assert_valid_ocsf(closed)
    assert (verdicts[2].verdict, verdicts[2].campaign) == ("suspect", opened["finding_info"]["uid"])


def test_a_reused_id_hides_nothing():
    with Detector() as detector:
        assert [detector.check(query(x, "same")).verdict for x in COPIES[:3]][-1] == "suspect"


def test_a_time_in_the_future_means_now():
    times = [None, datetime(2999, 1, 1, tzinfo=UTC), datetime.now(UTC)]
    with Detector() as detector:
        verdicts = [detector.check(query(x, time=t)) for x, t in zip(COPIES, times, strict=False)]
    assert verdicts[-1].verdict == "suspect"


def test_bad_input_is_a_verdict():
    with Detector() as detector:
        assert detector.check(Query(b"not audio")).verdict == "rejected"
        assert detector.check(query(COPIES[0], speaker="x" * 999)).verdict == "clear"
        assert detector.check(query(COPIES[0] * 0)).verdict == "unscorable"
    with pytest.raises(DejavoxError, match="closed"):
        detector.check(query(COPIES[0]))


def test_threads_may_share_a_detector():
    with Detector() as detector, ThreadPoolExecutor(4) as threads:
        verdicts = [
            v.verdict for v in threads.map(detector.check, (query(x, speaker="v") for x in COPIES))
        ]
    assert [verdicts.count(v) for v in ("clear", "suspect", "adversarial")] == [2, 8, 2]


def test_an_alert_whose_callback_fails_is_offered_again():
    alerts = []

    def flaky(alert):
        alerts.append(alert)
        if len(alerts) == 1:
            raise OSError("the SIEM is away")

    detector = Detector(on_alert=flaky)
    for x in COPIES[:2]:
        detector.check(query(x, speaker="v"))
    with pytest.raises(OSError, match="away"):
        detector.check(query(COPIES[2], speaker="v"))
    assert detector.check(query(COPIES[3], speaker="v")).verdict == "suspect"
    assert alerts == 2 * alerts[:1]


def test_state_is_tied_to_its_secret_and_settings(tmp_path):
    Detector(state=tmp_path, secret="the first secret").close()
    for options, cause in (
        ({"secret": "two"}, "secret"),
        ({}, "DEJAVOX_SECRET"),
        ({"secret": "the first secret", "profile": "paper"}, "profile is paper"),
    ):
        with pytest.raises(DejavoxError, match=f"{cause}.*fresh history"):
            Detector(state=tmp_path, **options)
    assert b"the first secret" not in (tmp_path / "deployment.json").read_bytes()


def test_a_mistyped_option_suggests_the_right_one():
    with pytest.raises(DejavoxError, match="match_score"):
        Detector(match_scor=1)


def test_with_no_model_nothing_of_it_is_imported():
    code = "import sys, dejavox, dejavox_agents.running; dejavox.Detector(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    unwanted = ("torch", "dejavox.oneshot", "dejavox.lab", "matplotlib")
    assert not [name for name in loaded if name.startswith(unwanted)]
