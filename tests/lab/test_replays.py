"""The lab's ways of replaying a recording."""

import numpy as np
import pytest

from dejavox.audio import RATE
from dejavox.lab import native, replays
from dejavox.lab.bench import LabFingerprinter
from dejavox.lab.material import Material
from dejavox.rules import Rules
from tests.support import need
from tests.support.speech import voice

SPEECH = Material("made up", [voice(n, 3) for n in range(8)], [voice(n) for n in range(10, 16)])


def measured(replayer):
    return replays.measure(replayer, SPEECH, LabFingerprinter(Rules(), 0), 0)


def test_a_replay_through_g729_is_changed_and_flagged():
    need(native.bcg729() is not None, "libbcg729")
    replayer = replays.replayers()["G.729 on both calls"]
    original, _ = replayer(SPEECH.stolen[0], np.random.default_rng(0))
    assert not np.allclose(original, SPEECH.stolen[0], atol=1e-3)
    assert measured(replayer)["same_account"]["flagged"] == 1


def test_the_noise_suppressor_suppresses_noise():
    need(native.rnnoise() is not None, "the pyrnnoise package")
    noise = np.random.default_rng(0).normal(0, 0.02, 2 * RATE).astype(np.float32)
    assert native.suppress_noise(noise)[RATE:].std() < noise.std() / 3


def test_ten_seconds_of_a_call_among_other_speech_are_flagged_at_its_account():
    own = [voice(n, 3) for n in range(20, 30)]
    assert measured(replays.among_other_speech(SPEECH.stolen, own))["same_account"]["flagged"] == 1


@pytest.mark.parametrize("account", ["same_account", "another_account"])
def test_other_speech_is_not_counted_as_a_replay(account):
    found = measured(lambda x, rng: replays.Calls(x, voice(100 + rng.integers(1_000), 3)))
    assert found[account] == {"flagged": 0, "paged": 0}
