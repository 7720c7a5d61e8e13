"""What counts as speech. Every scenario is audio in and verdicts out."""

import math

import numpy as np
import scipy.linalg
import scipy.signal

from dejavox.audio import RATE, effects
from dejavox.features import analysis, anchors, sketch
from dejavox.features.analysis import analyse
from dejavox.features.short_stft import sustained_frames
from dejavox.lab import disguises, line_sounds
from tests.detect.rules.switches import HUGE, Switch, fails_without
from tests.detect.rules.traffic import (
    Detector,
    findings_from_calls,
    new_rng,
    pages_from_calls,
    probes,
    unbroken,
    voice,
)
from tests.support.speech import real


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
    assert sum(bool(pages_from_calls(attack)) for attack in attacks) >= 6


def test_replays_of_one_word_amid_seconds_of_line_noise_are_mostly_caught():
    """The line is silent for the first second, so its noise cannot be measured as steady."""
    rng = new_rng()

    def in_a_call(word):
        x = np.pad(word, 3 * RATE // 2)
        x[RATE:] += rng.normal(0, effects.rms(word) / 25, len(x) - RATE)
        return x

    words = [unbroken(voice(n, 3), 0.4) for n in range(10)]
    found = [pages_from_calls([in_a_call(x), in_a_call(x)], "a") for x in words]
    assert found.count({"replay"}) >= 6


@fails_without(sketch_range_db=math.inf)
def test_replays_of_real_words_through_a_room_amid_faint_line_noise_are_often_caught():
    """The room spoils the harmonics, so these rest on the waveform, which noise dilutes."""
    rng, caught = new_rng(), 0

    def in_a_call(words):
        x = np.pad(words, 2 * RATE)
        x[RATE:] += rng.normal(0, effects.rms(words) / 100, len(x) - RATE)
        return x

    for words in (unbroken(x, 0.8) for x in real("sentences", 24)):
        replay = effects.room(words, 0.4, rng, direct_db=-3)[: len(words)]
        caught += pages_from_calls([in_a_call(words), in_a_call(replay)], "a") == {"replay"}
    assert caught >= 12


@fails_without(Switch(anchors, "PEAK_FAMILIES", ()))
def test_replays_of_one_word_over_a_hum_are_mostly_caught_at_another_account():
    rng, words = new_rng(), [np.pad(unbroken(voice(n, 3), 0.7), RATE // 4) for n in range(48)]
    found = [pages_from_calls([x, disguises.hum(x, rng, [])]) for x in words]
    assert found.count({"replay"}) >= 30


def test_replays_over_a_quieter_talker_are_mostly_caught_at_another_account():
    pairs = [(voice(n, 1.5), voice(n, 1.5) + 0.18 * voice(100 + n, 1.5)) for n in range(16)]
    assert [pages_from_calls(pair) for pair in pairs].count({"replay"}) >= 12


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


def spaced_syllables(number, gap):
    syllables = np.split(unbroken(voice(number, 4), 1), 8)
    return np.concatenate([np.pad(s * np.hanning(len(s)), (0, gap)) for s in syllables])


def with_faint_noise(x, rng):
    return np.concatenate([effects.noise(x, 40, rng), rng.normal(0, 3e-5, 3 * RATE)])


@fails_without(faint_db=math.inf)
def test_faint_noise_between_syllables_seldom_hides_a_replay_at_another_tempo():
    """The noise cannot be measured as steady, and only the signatures can link these."""
    rng, caught = new_rng(), 0
    for n in range(12):
        x = spaced_syllables(n, RATE // 2)
        pair = [with_faint_noise(each, rng) for each in (x, effects.tempo(x, 1.05))]
        caught += pages_from_calls(pair, "a") == {"replay"}
    assert caught >= 8


def test_faint_noise_between_syllables_does_not_hide_pairs_of_probes():
    """The noise stops where the speech does, so it cannot be measured as steady noise."""
    rng, recordings = new_rng(), [spaced_syllables(n, RATE // 3) for n in range(4)]
    clips = [with_faint_noise(x, rng) for x in recordings for _ in range(2)]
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


def resynthesised(x, source):
    """The words of `x`, spoken with that source in place of the larynx, by linear prediction."""
    size, order = 400, 18
    emphasised, window = scipy.signal.lfilter([1, -0.97], 1, x), np.hanning(size + 1)[:-1]
    source, out = np.pad(source, (size, 0)), np.zeros(len(x))
    for at in range(0, len(x) - size, size // 2):
        frame = emphasised[at : at + size] * window
        lags = np.correlate(frame, frame, "full")[size - 1 : size + order]
        lags[0] = lags[0] * 1.0001 + 1e-12
        tract = scipy.linalg.solve_toeplitz(lags[:-1], lags[1:])
        sound = scipy.signal.lfilter([1], [1, *-tract], source[at : at + 2 * size])[size:]
        out[at : at + size] += window * sound * np.sqrt(lags[0] - tract @ lags[1:])
    out = scipy.signal.lfilter([1], [1, -0.9], out)
    return effects.as_samples(0.3 * out / np.abs(out).max())


def whisper(x, rng):
    return resynthesised(x, rng.standard_normal(len(x)))


def creak(x, rng, hz=50, breath=0.005):
    """The pulses come unevenly, about `hz` times a second."""
    pulses = np.cumsum(rng.uniform(0.7, 1.3, len(x) // 100) * RATE / hz).astype(int)
    source = rng.normal(0, breath, len(x))
    source[pulses[pulses < len(x)]] = 1
    return resynthesised(x, source)


def hushed(rng, seconds=2):
    """A whisper with no trace of harmonics: noise through two resonances that keep moving."""
    count, frames = int(seconds * RATE), int(seconds * RATE) // 128 + 1
    hz, _, bins = scipy.signal.stft(rng.standard_normal(count), RATE, nperseg=256)

    def wander(low, high):
        knots = rng.uniform(low, high, int(7 * seconds) + 1)
        return np.interp(np.linspace(0, len(knots) - 1, frames), np.arange(len(knots)), knots)

    formants = wander(300, 900), wander(1000, 3000)
    gains = sum(1 / (1 + ((hz[:, None] - f) / 150) ** 2) for f in formants)
    x = scipy.signal.istft(bins[:, :frames] * gains * np.clip(wander(-0.3, 1.5), 0, 1))[1]
    return effects.as_samples(np.pad(0.3 * x / np.abs(x).max(), RATE // 4))


def is_caught(x):
    """Whether its probes are suspect at the third, and its second use is a replay."""
    again = effects.through(np.pad(x, 1_234), "g711")
    is_replay = pages_from_calls([x, again], "a") == {"replay"}
    return is_replay and last_verdict(probes(x, 3)) == "suspect"


@fails_without(movement_db=math.inf)
def test_attacks_in_a_whisper_are_caught():
    rng = new_rng()
    assert all(is_caught(hushed(rng)) for _ in range(4))


@fails_without(harmonic_share=0)
def test_a_murmur_beside_a_whisper_does_not_hide_its_probes():
    """The murmur has harmonics enough to be the clip's voice, and is new in each probe."""
    x = hushed(new_rng(), 4)
    clips = (np.concatenate([x, unbroken(voice(n), 0.3) / 2]) for n in range(3))
    assert last_verdict(clips) == "suspect"


@fails_without(Switch(sketch, "TAPER_BINS", 0))
def test_attacks_with_one_creaky_word_are_mostly_caught():
    rng = new_rng()
    words = (np.pad(creak(hushed(rng, 0.5), rng, 33, 0), RATE // 4) for _ in range(40))
    assert sum(map(is_caught, words)) >= 29


def with_no_steady_noise(power, noise, *rest):
    return sustained_frames(power, 0 * noise, *rest)


@fails_without(Switch(analysis, "sustained_frames", with_no_steady_noise))
def test_faint_coloured_clicks_are_seldom_taken_for_a_whisper():
    rng, moved = new_rng(), 0
    for _ in range(600):
        static = effects.equalise(line_sounds.static(rng), rng.uniform(-15, 15, 7))
        found = analyse(effects.noise(np.pad(static, RATE // 2), rng.uniform(15, 60), rng))
        moved += bool(found and found.speech.lacks_harmonics)
    assert moved <= 8


@fails_without(movement_db=0)
def test_the_same_coloured_static_that_swells_and_fades_pages_nobody():
    rng = new_rng()
    static = effects.equalise(rng.normal(0, 0.03, 2 * RATE), [0, -10, 6, -10, 6, -10, 0])
    static = np.pad(static * np.sin(np.linspace(0, 5 * np.pi, len(static))) ** 2, RATE // 2)
    assert not findings_from_calls(probes(static, 3), "a")
    assert not pages_a_customer(static)
