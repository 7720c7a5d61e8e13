"""FraudWhistler through the Python API and `scan`, with a toy model."""

import orjson
import pytest

from dejavox import DejavoxError, Detector
from tests.oneshot import toy
from tests.support import ROOT
from tests.support.alerts import assert_valid_ocsf
from tests.support.deployment import dejavox
from tests.support.speech import query, record


@pytest.fixture
def model(tmp_path):
    enrol = toy.write_speakers(tmp_path / "enrol", [1, 2])
    return {"model": toy.MODEL, "calibration": toy.write_rule(tmp_path / "rule"), "enrol": enrol}


def test_a_flag_is_a_suspect_verdict_and_a_low_finding(model):
    alerts = []
    with Detector(**model, on_alert=alerts.append) as detector:
        assert detector.check(query(toy.speech(1), speaker="s1")).campaign is None
        verdict = detector.check(query(toy.example(3, 1), speaker="s1"))
    opened = orjson.loads(alerts[0])
    assert_valid_ocsf(opened)
    assert (verdict.verdict, verdict.campaign) == ("suspect", opened["finding_info"]["uid"])
    assert (opened["unmapped"]["kind"], opened["severity"], opened["is_alert"]) == (
        "one-shot",
        "Low",
        False,
    )


def test_scan_counts_what_it_could_not_check(model):
    lines = [record(toy.example(3, 1), speaker="s1"), record(toy.speech(1), speaker="nobody")]
    flags = [part for name, value in model.items() for part in (f"--{name}", value)]
    scanned = dejavox("scan", "-", *flags, stdin=b"\n".join(lines).decode(), PYTHONPATH=str(ROOT))
    assert scanned.returncode == 1
    assert "1 suspect" in scanned.stderr
    assert "1 not checked for a one-shot attack: unknown speaker" in scanned.stderr


def test_another_models_calibration_is_refused_and_the_state_folder_released(model, tmp_path):
    toy.write_rule(model["calibration"], model="another")
    with pytest.raises(DejavoxError, match="another"):
        Detector(**model, state=tmp_path / "state")
    Detector(state=tmp_path / "state").close()
