"""The query attacks really optimise, against Resemblyzer's encoder."""

import importlib.util
import itertools

import numpy as np
import pytest

from dejavox.lab import probing
from dejavox.lab.attacks import ATTACKS
from dejavox.lab.disguises import DISGUISES
from dejavox.oneshot.models import load_model
from tests.support import need
from tests.support.speech import real, voice


class Listening(probing.Victim):
    def __init__(self, model, enrolled, threshold):
        super().__init__(model, model.embed([enrolled])[0], threshold)
        object.__setattr__(self, "batches", [])

    def score(self, clips):
        self.batches.append(super().score(clips))
        return self.batches[-1]


@pytest.fixture(scope="module")
def model():
    need(importlib.util.find_spec("resemblyzer"), "the lab extra")
    return load_model("resemblyzer")


@pytest.mark.parametrize(
    ("name", "queries", "gain"),
    [("FakeBob", 410, 0.01), ("genetic", 801, 0.003), ("SirenAttack", 401, 0.003)],
)
def test_the_score_climbs(model, name, queries, gain):
    clips = real("sentences", 30)
    victim, x = Listening(model, clips[0], 1.0), clips[-1][8_000:24_000]
    sent = list(itertools.islice(probing.queries(ATTACKS[name], x, [0], victim), queries))
    assert victim.batches[-1].mean() > victim.batches[0].mean() + gain
    assert np.abs(np.array(sent) - x).max() < 0.03


def test_kenansville_closes_in_on_the_threshold(model):
    x = real("sentences", 1)[0][:48_000]
    victim = Listening(model, x, 0.8)
    assert len(list(probing.queries(ATTACKS["Kenansville"], x, [0], victim))) == 15
    first, *_, last = (abs(batch[0] - 0.8) for batch in victim.batches)
    assert last < 0.01 < first


def test_a_trace_is_cached(model, tmp_path):
    victim = Listening(model, voice(1), 1.0)
    traces = [probing.trace("genetic", voice(2, 1), [0], victim, 22, tmp_path) for _ in range(2)]
    assert len(victim.batches) == 1
    np.testing.assert_array_equal(
        traces[0],
        list(itertools.islice(probing.queries(ATTACKS["genetic"], voice(2, 1), [0], victim), 22)),
    )
    np.testing.assert_array_equal(*traces)


@pytest.mark.parametrize("name", [name for name in DISGUISES if name != "nothing"])
def test_a_disguise_is_drawn_anew_for_each_query_or_pair(name):
    def twins(x, threshold, rng):
        yield np.tile(x, (12, 1))

    def distinct(paired):
        sent = probing.queries(
            twins, voice(1, 0.7), [0], disguise=DISGUISES[name], paired=paired, decoys=[voice(2)]
        )
        return [x.tobytes() for x in sent]

    assert distinct(True)[::2] == distinct(True)[1::2] == distinct(False)[:6]
    assert len(set(distinct(False))) > 1
