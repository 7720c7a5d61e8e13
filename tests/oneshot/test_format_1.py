"""Calibrations from the first release open whole, and give the verdicts that they gave then.

The files in `format_1/` were written by commit 49e6134: two by its `dejavox calibrate` on the toy
model, and `checks.json` by its checker on the trials below.
"""

import json
from pathlib import Path

import msgspec
import pytest

from dejavox.oneshot.calibration import read_calibration
from dejavox.oneshot.checker import OneShotChecker, Trial
from tests.oneshot import toy

FOLDER = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("preset", ["fitted", "published"])
def test_it_opens_whole_and_judges_as_before(preset, tmp_path):
    file = FOLDER / f"{preset}.json"
    opened = json.loads(msgspec.json.encode(read_calibration(file)))
    assert opened.pop("back_end") is None
    for added in ("early_stop", "distorted_floor"):
        assert opened["rule"].pop(added, None) is None
    assert opened == json.loads(file.read_text())

    checker = OneShotChecker(toy.MODEL, file, toy.write_speakers(tmp_path, range(3)), b"secret")
    clips = toy.speech(1), toy.speech(1, 1), toy.example(2, 1), toy.speech(2)
    checks = checker.check([Trial(x, "s1", b"") for x in clips])
    expected = json.loads((FOLDER / "checks.json").read_text())[preset]
    assert [[check.outcome, check.reason] for check in checks] == expected
