"""What counts as speech. Every scenario is audio in and verdicts out."""

import math

import numpy as np

from dejavox.audio import RATE, effects
from tests.detect.rules.switches import HUGE, fails_without
from tests.detect.rules.traffic import Detector, new_rng, probes, voice


def last_verdict(clips):
    detector = Detector()
    return [detector.hear(x, speaker="a") for x in clips][-1]


def unbroken(x, seconds):
    """The stretch of that length that comes nearest to having no pause."""
    length, running = int(seconds * RATE), np.cumsum(np.sqrt(np.abs(x)))
    return x[(running[length:] - running[:-length]).argmax() :][:length]


@fails_without(REFERENCE_RANK=1)
def test_a_loud_click_does_not_hide_quiet_probes():
    rng = new_rng()
    clips = probes(voice(1) / 500, 3, sigma=1e-5)
    for x in clips:
        at = rng.integers(len(x) // 4, len(x) // 2)
        x[at : at + 80] = rng.uniform(-0.9, 0.9, 80)
    assert last_verdict(clips) == "suspect"


@fails_without(FAINT_DB=math.inf)
def test_faint_noise_between_syllables_does_not_hide_pairs_of_probes():
    """The noise stops where the speech does, so it cannot be measured as steady noise."""
    rng, clips = new_rng(), []
    for n in range(4):
        syllables = np.split(unbroken(voice(n, 4), 1), 8)
        x = np.concatenate([np.pad(s * np.hanning(len(s)), (0, RATE // 3)) for s in syllables])
        for _ in range(2):
            clips.append(np.concatenate([effects.noise(x, 40, rng), rng.normal(0, 3e-5, 3 * RATE)]))
    assert last_verdict(clips) == "suspect"


@fails_without(NOISE_MARGIN=0)
def test_probes_under_noise_as_loud_as_the_speech_are_caught():
    rng = new_rng()
    assert last_verdict(effects.noise(voice(1, 3), 0, rng) for _ in range(3)) == "suspect"


@fails_without(PADDING_DB=math.inf)
def test_padding_with_silence_does_not_hide_noisy_probes():
    rng = new_rng()
    clips = (np.pad(effects.noise(voice(1, 3), -1, rng), 2 * RATE) for _ in range(3))
    assert last_verdict(clips) == "suspect"


@fails_without(SHORT_CLIP_FRAMES=1)
def test_probes_of_one_syllable_with_no_pause_are_mostly_caught():
    syllables = [unbroken(voice(n, 3), 0.22) for n in range(20)]
    assert [last_verdict(probes(x, 3)) for x in syllables].count("suspect") >= 12


@fails_without(SPEECH_FRAMES=0)
def test_callers_who_press_the_same_keys_are_not_copies_of_each_other():
    keys = [(697, 1209), (852, 1477), (770, 1336), (941, 1336), (697, 1477), (852, 1209)]
    tones = [effects.tone(low, 0.3, 0.2) + effects.tone(high, 0.3, 0.2) for low, high in keys]
    dialled = np.concatenate([np.pad(x * np.hanning(len(x)), RATE // 8) for x in tones])
    assert last_verdict(probes(dialled, 3)) == "unscorable"


@fails_without(SPEECH_FRAMES=HUGE)
def test_half_a_second_of_speech_is_enough_to_be_checked():
    assert last_verdict(probes(unbroken(voice(1, 4), 0.5), 3)) == "suspect"
