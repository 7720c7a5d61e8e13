"""What counts as speech. Every scenario is audio in and verdicts out."""

import math

import numpy as np

from dejavox.audio import RATE, effects
from dejavox.features import anchors
from dejavox.lab import line_sounds
from tests.detect.rules.switches import HUGE, Switch, fails_without
from tests.detect.rules.traffic import (
    Detector,
    findings_from_calls,
    new_rng,
    probes,
    unbroken,
    voice,
)


def last_verdict(clips):
    detector = Detector()
    return [detector.hear(x, speaker="a") for x in clips][-1]


def pages_a_customer(sound):
    """The sound comes before whatever the customer says, in each of four calls."""
    rng = new_rng()
    calls = (effects.noise(np.concatenate([sound, voice(n, 1)]), 40, rng) for n in range(4))
    return bool(findings_from_calls(calls, "a") - {"background"})


@fails_without(pure_tone_db=math.inf)
def test_a_rising_tone_in_every_call_pages_nobody():
    assert not pages_a_customer(0.3 * line_sounds.sweep(new_rng()))


@fails_without(steady_tone_drift=0)
def test_a_chime_or_a_buzzer_in_every_call_pages_nobody():
    assert not pages_a_customer(0.3 * line_sounds.chime(new_rng()))
    assert not pages_a_customer(0.3 * line_sounds.buzzer(new_rng()))


@fails_without(voiced_ripple_db=0)
def test_the_same_static_in_every_call_pages_nobody():
    assert not pages_a_customer(0.3 * line_sounds.static(new_rng()))


@fails_without(click_db=math.inf)
def test_calls_that_hold_only_the_same_double_clicks_are_not_replays():
    """Two clicks a few milliseconds apart have a spectrum like a voice's harmonics."""
    rng, clicks = new_rng(), np.zeros(2 * RATE)
    for at in range(RATE // 8, len(clicks), RATE // 4):
        clicks[[at, at + rng.integers(60, 160)]] = 0.9
    assert not findings_from_calls(probes(clicks, 3), "a")


@fails_without(burst_db=math.inf)
def test_probes_between_bursts_of_loud_noise_are_mostly_linked_across_accounts():
    rng = new_rng()

    def between_bursts(x):
        return np.concatenate([rng.normal(0, 0.25, RATE // 2), x, rng.normal(0, 0.25, RATE // 2)])

    attacks = [[between_bursts(x / 30) for x in probes(voice(n, 1), 3)] for n in range(12)]
    assert sum(bool(findings_from_calls(attack)) for attack in attacks) >= 6


@fails_without(sketch_range_db=math.inf)
def test_replays_of_one_word_amid_seconds_of_line_noise_are_mostly_caught():
    """The line is silent for the first second, so its noise cannot be measured as steady."""
    rng = new_rng()

    def in_a_call(word):
        x = np.pad(word, 3 * RATE // 2)
        x[RATE:] += rng.normal(0, effects.rms(word) / 25, len(x) - RATE)
        return x

    words = [unbroken(voice(n, 3), 0.4) for n in range(10)]
    found = [findings_from_calls([in_a_call(x), in_a_call(x)], "a") for x in words]
    assert found.count({"replay"}) >= 6


@fails_without(Switch(anchors, "PEAK_FAMILIES", ()))
def test_replays_over_a_quieter_talker_are_mostly_caught_at_another_account():
    pairs = [(voice(n, 1.5), voice(n, 1.5) + 0.18 * voice(100 + n, 1.5)) for n in range(16)]
    assert [findings_from_calls(pair) for pair in pairs].count({"replay"}) >= 12


@fails_without(reference_rank=1)
def test_a_loud_yelp_does_not_hide_quiet_pairs_of_probes():
    clips = [x / 300 for n in range(4) for x in probes(voice(n), 2)]
    yelps = [np.pad(3 * unbroken(voice(100 + n), 0.06), (0, RATE // 4)) for n in range(8)]
    assert last_verdict(map(np.concatenate, zip(yelps, clips, strict=True))) == "suspect"


def test_a_loud_click_does_not_hide_quiet_probes():
    rng = new_rng()
    clips = probes(voice(1) / 500, 3, sigma=1e-5)
    for x in clips:
        at = rng.integers(len(x) // 4, len(x) // 2)
        x[at : at + 80] = rng.uniform(-0.9, 0.9, 80)
    assert last_verdict(clips) == "suspect"


@fails_without(faint_db=math.inf)
def test_faint_noise_between_syllables_does_not_hide_pairs_of_probes():
    """The noise stops where the speech does, so it cannot be measured as steady noise."""
    rng, clips = new_rng(), []
    for n in range(4):
        syllables = np.split(unbroken(voice(n, 4), 1), 8)
        x = np.concatenate([np.pad(s * np.hanning(len(s)), (0, RATE // 3)) for s in syllables])
        for _ in range(2):
            clips.append(np.concatenate([effects.noise(x, 40, rng), rng.normal(0, 3e-5, 3 * RATE)]))
    assert last_verdict(clips) == "suspect"


@fails_without(noise_margin=0)
def test_noisy_probes_that_each_have_another_tempo_are_caught():
    """A change of tempo spoils the waveform, so only the signatures can link these."""
    rng = new_rng()
    clips = (effects.tempo(voice(1, 3), factor) for factor in (0.92, 1, 1.08))
    assert last_verdict(effects.noise(x, 5, rng) for x in clips) == "suspect"


def test_probes_under_noise_as_loud_as_the_speech_are_caught():
    rng = new_rng()
    assert last_verdict(effects.noise(voice(1, 3), 0, rng) for _ in range(3)) == "suspect"


@fails_without(padding_db=math.inf)
def test_padding_with_silence_does_not_hide_noisy_probes():
    rng = new_rng()
    clips = (effects.noise(effects.tempo(voice(1, 3), tempo), 5, rng) for tempo in (0.92, 1, 1.08))
    clips = (np.pad(x, 2 * RATE) for x in clips)
    assert last_verdict(clips) == "suspect"


@fails_without(short_clip_frames=1)
def test_probes_of_one_syllable_with_no_pause_are_mostly_caught():
    syllables = [unbroken(voice(n, 3), 0.22) for n in range(20)]
    assert [last_verdict(probes(x, 3)) for x in syllables].count("suspect") >= 12


@fails_without(speech_frames=0)
def test_calls_that_hold_only_the_same_blip_of_a_voice_are_not_replays():
    assert not findings_from_calls(probes(np.pad(unbroken(voice(1), 0.08), RATE // 2), 3), "a")


@fails_without(speech_frames=0)
def test_a_call_that_holds_only_a_steady_tone_is_not_passed_as_clear():
    assert last_verdict([effects.noise(effects.tone(440, 2, 0.2), 30, new_rng())]) == "unscorable"


def dialled():
    keys = [(697, 1209), (852, 1477), (770, 1336), (941, 1336), (697, 1477), (852, 1209)]
    tones = [effects.tone(low, 0.3, 0.2) + effects.tone(high, 0.3, 0.2) for low, high in keys]
    return np.concatenate([np.pad(x * np.hanning(len(x)), RATE // 8) for x in tones])


def test_callers_who_press_the_same_keys_are_not_copies_of_each_other():
    assert not findings_from_calls(probes(dialled(), 6))


def test_a_call_that_holds_only_keypad_tones_is_not_passed_as_clear():
    assert last_verdict(probes(dialled(), 3)) == "unscorable"


@fails_without(speech_frames=HUGE)
def test_half_a_second_of_speech_is_enough_to_be_checked():
    assert last_verdict(probes(unbroken(voice(1, 4), 0.5), 3)) == "suspect"
