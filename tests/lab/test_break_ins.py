"""The attackers really get in when nothing stops them, and the lab counts that rightly."""

import numpy as np
import pytest

from dejavox.audio import effects
from dejavox.lab import break_ins
from dejavox.lab.bench import Bench, LabFingerprinter
from dejavox.lab.probing import Victim
from dejavox.rules import Rules
from tests.support.speech import probes, voice

ATTACKERS = {attacker.name: attacker for attacker in break_ins.ATTACKERS}


class Timbre:
    """A speaker model that hears only the level of each octave."""

    def embed(self, clips):
        rows = []
        for x in clips:
            power, hz = np.abs(np.fft.rfft(x)) ** 2, np.fft.rfftfreq(len(x), 1 / 16_000)
            levels = np.log(np.histogram(hz, 125 * 2 ** np.arange(6), weights=power)[0] + 1e-9)
            shape = levels - levels.mean()
            rows.append(shape / (np.linalg.norm(shape) + 1e-12))
        return np.array(rows, np.float32)


def run(name, *, short_by, budget):
    """The victim sounds like the impostor through a filter. The first try falls that far short."""
    utterances, model = [voice(n, 1.2) for n in range(35)], Timbre()
    victims_voice = effects.equalise(utterances[0], [9, -9, 9, -9, 9, -9, 9])
    enrolment, own = model.embed([victims_voice, utterances[0]])
    threshold = float(own @ enrolment + short_by * (1 - own @ enrolment))
    start = break_ins.Start(Victim(model, enrolment, threshold), victims_voice, utterances)
    fingerprinter = LabFingerprinter(Rules(), 0)
    row = break_ins.measure(
        ATTACKERS[name], [start], utterances[1:], fingerprinter, budget=budget, seed=0
    )
    return row["accepted_at"][0], row["paged_at"][0], row["accepted_unseen"]


def test_a_search_in_few_parameters_gets_in_but_not_before_a_page():
    accepted_at, paged_at, unseen = run("Few parameters", short_by=0.8, budget=200)
    assert paged_at < accepted_at
    assert unseen == 0


def test_an_impostor_who_is_accepted_at_once_is_counted_as_unseen():
    assert run("Keeps trying", short_by=-0.1, budget=40) == (1, None, 1)


@pytest.mark.parametrize("name", ["Keeps trying", "Few parameters, over new speech"])
def test_new_speech_for_every_query_is_paged_at_the_thirtieth(name):
    assert run(name, short_by=2, budget=40) == (None, 30, 0)


def test_a_finding_that_flags_no_query_is_a_page_too():
    silence, rules = np.zeros(16_000, np.float32), Rules()
    start = break_ins.Start(Victim(Timbre(), np.zeros(5), 1), voice(0), [silence])
    attacker, fingerprinter = ATTACKERS["FakeBob"], LabFingerprinter(rules, 0)
    row = break_ins.measure(attacker, [start], [], fingerprinter, budget=40, seed=0)
    assert row["paged_at"] == [30]


def test_an_acceptance_of_the_victims_own_voice_is_no_win():
    assert run("Decisions only", short_by=0.9, budget=8)[:2] == (None, 3)


def test_an_attacker_who_sees_verdicts_cannot_disguise_its_way_past_a_refusal():
    """No disguise troubles this model, so only refusing the whole account stops the search."""
    accepted_at, paged_at, _ = run("Few parameters, seeing verdicts", short_by=0.8, budget=200)
    assert accepted_at is None
    assert paged_at < 10


def test_a_search_in_identification_is_paged_with_no_account_and_no_steady_source():
    assert run("Few parameters, in identification", short_by=2, budget=20)[1] < 10


def test_a_query_that_is_refused_is_never_accepted():
    start = break_ins.Start(Victim(Timbre(), np.zeros(5), 0), voice(0), [voice(1)])
    rules = Rules()
    attacker = ATTACKERS["FakeBob, seeing verdicts"]._replace(least_snr_db=200)
    gate = break_ins._Gate(attacker, start, Bench(rules), LabFingerprinter(rules, 0), budget=5)
    assert np.isnan(gate.score(probes(voice(1), 4))).tolist() == [False, False, True, True]
