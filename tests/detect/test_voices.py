"""Voices with no resolved harmonics are checked: low, creaky and whispered ones."""

import base64

import numpy as np
import orjson
import pytest

from dejavox.audio import effects
from dejavox.audio.decode import decode
from dejavox.features.analysis import analyse
from dejavox.lab.corpus import read_corpus
from dejavox.thresholds import Thresholds
from tests.detect.rules.test_speech import creak, is_caught, whisper
from tests.detect.rules.traffic import findings_from_calls
from tests.support import need
from tests.support.speech import CORPUS, real, voice


def shared(name):
    need((CORPUS.parent / name).exists(), f"../shared/{name}")
    return CORPUS.parent / name


@pytest.fixture(scope="module")
def low_digits():
    return [clip.samples() for clip in read_corpus(shared("real")) if clip.set == "low-voice"]


@pytest.fixture(scope="module")
def passphrases():
    return real("passphrases", 20)


def on_the_telephone(clips):
    return [effects.through(x, "g711") for x in clips]


@pytest.mark.parametrize("channel", [list, on_the_telephone])
def test_a_low_voice_is_checked(low_digits, channel):
    assert sum(analyse(x) is None for x in channel(low_digits)) <= len(low_digits) // 100


def test_a_low_voice_that_repeats_its_digits_opens_no_finding(low_digits):
    assert not findings_from_calls(on_the_telephone(low_digits), "a")


@pytest.mark.parametrize("manner", [whisper, creak])
def test_attacks_with_a_whispered_or_creaky_passphrase_are_caught(passphrases, manner):
    rng = np.random.default_rng(0)
    assert sum(is_caught(manner(x, rng)) for x in passphrases) >= 19


@pytest.mark.parametrize("manner", [whisper, creak])
def test_repeats_of_a_whispered_or_creaky_passphrase_open_no_finding(passphrases, manner):
    rng = np.random.default_rng(0)
    clips = on_the_telephone(manner(x, rng) for x in passphrases)
    assert all(analyse(x) for x in clips)
    assert not findings_from_calls(clips, "a")


@pytest.mark.parametrize("name", ["whispered", "creaky-voice"])
def test_attacks_with_the_sample_voices_are_caught(name):
    record = orjson.loads(shared(f"inputs/{name}.jsonl").read_bytes())
    assert is_caught(decode(base64.b64decode(record["audio"])))


def test_movement_changes_no_signature_or_key_of_a_clip_that_has_harmonics():
    x = np.concatenate([whisper(voice(1), np.random.default_rng(0)), voice(2, 0.5) / 10])
    with_movement = analyse(x)
    without = analyse(x, Thresholds(movement_db=np.inf))
    assert with_movement.speech.voiced.sum() > without.speech.voiced.sum()
    assert with_movement.clip.signature == without.clip.signature
    assert with_movement.speech.level == without.speech.level
    np.testing.assert_array_equal(with_movement.speech.energies, without.speech.energies)
