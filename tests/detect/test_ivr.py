"""Honest callers of an IVR with more prompts than any one match is compared with."""

import pytest

from dejavox.lab import ivr
from dejavox.lab.bench import LabFingerprinter
from dejavox.rules import Rules
from tests.support.speech import voice

PROMPTS = [voice([1, n], 1 + n % 3) for n in range(60)]
SPEECH = [voice([2, n], 2 + n % 2) for n in range(300)]


def measured(calls, *, decisions):
    fingerprinter = LabFingerprinter(Rules(), 0)
    return ivr.measure(PROMPTS, SPEECH[:calls], fingerprinter, decisions=decisions, seed=0)


def test_sixty_prompts_page_nobody():
    result = measured(300, decisions=True)
    assert (result["calls"], result["paged"]) == (300, 0)
    assert result["flagged"] <= 0.005 * result["calls"]
    assert result["prompts_learnt"] >= 5


@pytest.mark.parametrize("decisions", [True, False])
def test_one_seed_gives_one_result(decisions):
    assert measured(30, decisions=decisions) == measured(30, decisions=decisions)


def test_a_page_is_counted_when_every_caller_sends_one_recording():
    fingerprinter = LabFingerprinter(Rules(), 0)
    result = ivr.measure(PROMPTS[:1], 6 * SPEECH[:1], fingerprinter, decisions=False, seed=0)
    assert result["paged"]
    assert result["flagged"]
