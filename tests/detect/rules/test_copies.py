"""When one query is a copy of another."""

import math
from unittest import mock

import numpy as np
from msgspec.structs import replace

from dejavox.audio import RATE, effects
from dejavox.features.clip import Clip
from dejavox.matching import local_dtw, timing, waveform
from dejavox.matching.local_dtw import Peak
from dejavox.stages.cluster import index
from tests.detect.rules.switches import HUGE, Switch, fails_without
from tests.detect.rules.traffic import (
    Detector,
    Stages,
    altered,
    chain,
    findings_from_calls,
    new_rng,
    phrase,
    probes,
    rules,
    unbroken,
    voice,
)

CAUGHT = ["clear", "clear", "suspect"]
LEFT_ALONE = ["clear", "clear", "clear"]


def close_calls(rng, frames=18):
    """Three clips that keep time and agree loosely. Each scores 13 a frame with the one before."""
    return chain(phrase(rng, frames), lambda signs: altered(rng, signs, 12))


def out_of_time(signs):
    """The middle half comes two frames late, as when a person says a phrase again."""
    a, b = len(signs) // 4, 3 * len(signs) // 4
    return signs[np.r_[: a + 1, a : a + 2, a + 1 : b, b + 1, b + 3 : len(signs)]]


def practised_repeats(rng):
    """47 repeats of a phrase. Most score 50 to 150 with each other, and the last three 390."""
    habit = phrase(rng, 30)

    def nearly_the_same(repeat):
        """In each frame, six bands go back to the habit and six others depart from it."""
        closer = repeat.copy()
        for bands, departs in zip(closer, repeat != habit, strict=True):
            for group in (departs, ~departs):
                bands[rng.choice(np.flatnonzero(group), 6, replace=False)] *= -1
        return closer

    repeats = [altered(rng, habit, 10) for _ in range(45)]
    return repeats[:-1] + chain(repeats[-1], nearly_the_same)


@fails_without(waveform_z=math.inf, trial_z=math.inf)
def test_a_recording_that_comes_back_through_a_codec_is_a_replay_at_its_second_use():
    assert findings_from_calls([voice(1), effects.through(voice(1), "g711")]) == {"replay"}


@fails_without(waveform_z=0)
def test_a_customer_who_repeats_a_phrase_with_nearly_the_same_pitch_is_not_a_replay():
    """The pitch of each repeat wanders by about 2%, and so its phase goes its own way."""
    rng, x = new_rng(), voice(1)
    samples = np.arange(len(x))

    def repeat():
        knots = samples[:: RATE // 16]
        rate = np.interp(samples, knots, rng.normal(1, 0.02, len(knots)))
        return np.interp(np.cumsum(rate), samples, x)

    assert not any(findings_from_calls([repeat(), repeat()], "a") for _ in range(5))


def waveform_z(signs, other):
    """The evidence that two sketches of 16 frames, with those signs, are one waveform."""
    new, old = (
        Clip(bytes(160), 16 * b"\x80" + np.packbits(bits, bitorder="little").tobytes())
        for bits in (signs, other)
    )
    return waveform.correlate(new, [old], [Peak(100, 15, 15)], rules().thresholds)[0].z


@fails_without(rival_weight=0)
def test_a_steady_pitch_is_no_evidence_however_well_it_correlates():
    """Two takes of a held note agree at every pitch period, and a copy of noise at only one lag."""

    def z(period, disagreement):
        rng = new_rng()
        signs = np.resize(rng.random(period) > 0.5, 16 * 128)
        return waveform_z(signs, signs ^ (rng.random(len(signs)) < disagreement))

    assert z(period=32, disagreement=0.33) < 10 < z(period=2_048, disagreement=0.33)


@fails_without(rival_lags=0)
def test_the_flank_of_a_noisy_copys_peak_does_not_count_against_it():
    """Noise has flipped 35% of the signs, which leaves little evidence to spare."""
    rng = new_rng()
    sketches = rng.random((21, 2_048)) > 0.5
    assert np.median([waveform_z(x, x ^ (rng.permutation(2_048) < 720)) for x in sketches]) > 10


@fails_without(trial_z=0)
def test_unrelated_waveforms_are_seldom_correlated_in_full():
    """A pair that is dropped after the trial has a `z` of exactly 0."""
    pairs = new_rng().random((100, 2, 2_048)) > 0.5
    assert sum(waveform_z(*pair) != 0 for pair in pairs) <= 10


@fails_without(highest_rival=math.inf)
def test_replays_of_one_second_with_an_equally_loud_echo_are_often_caught():
    """The echo comes 30 ms later, and gives a second peak as high as the first."""
    recordings = [unbroken(voice(n, 3), 1.1) for n in range(20)]
    pairs = [(x, np.pad(x, (0, 480)) + np.pad(x, (480, 0))) for x in recordings]
    assert [findings_from_calls(pair, "a") for pair in pairs].count({"replay"}) >= 9


@fails_without(match_score=HUGE)
def test_copies_that_score_highly_are_caught_even_if_they_do_not_keep_time():
    rng, detector = new_rng(), Detector()
    clips = chain(phrase(rng, 48), lambda signs: out_of_time(altered(rng, signs, 12)))
    assert [detector.see(clip, "a") for clip in clips] == CAUGHT


@fails_without(
    Switch(timing, "keeps_time", lambda *_: True),
    match_score=0,
    tight_agreement=0,
    straight_share=0,
    straight_tolerance_frames=HUGE,
)
def test_a_customer_whose_repeats_are_close_calls_but_out_of_time_is_left_alone():
    rng, detector = new_rng(), Detector()
    clips = chain(phrase(rng, 32), lambda signs: out_of_time(altered(rng, signs, 12)))
    assert [detector.see(clip, "a") for clip in clips] == LEFT_ALONE


@fails_without(
    Switch(timing, "keeps_time", lambda *_: False),
    close_score=HUGE,
)
def test_close_calls_that_keep_time_are_caught_at_one_account():
    detector = Detector()
    assert [detector.see(clip, "a") for clip in close_calls(new_rng())] == CAUGHT


@fails_without(Switch(index, "_repeats", lambda *_: 48))
def test_close_calls_that_keep_time_are_caught_across_accounts():
    detector, clips = Detector(), close_calls(new_rng())
    assert [detector.see(clip, f"a{n}", "key") for n, clip in enumerate(clips)] == CAUGHT


@fails_without(straight_tolerance_frames=0)
def test_close_calls_that_are_played_a_little_faster_still_keep_time():
    rng, detector = new_rng(), Detector()
    clips = chain(phrase(rng, 24), lambda signs: np.delete(altered(rng, signs, 12), 11, axis=0))
    assert [detector.see(clip, "a") for clip in clips] == CAUGHT


@fails_without(timing_frames=HUGE)
def test_close_calls_that_keep_time_are_caught_amid_other_speech():
    """The copied 56 frames score 224. A path through the speech around them may wander."""
    rng = new_rng()
    for _ in range(8):
        detector, copies = Detector(), chain(phrase(rng, 56), lambda signs: altered(rng, signs, 16))
        clips = [np.concatenate([phrase(rng, 40), signs, phrase(rng, 40)]) for signs in copies]
        assert [detector.see(clip, "a") for clip in clips] == CAUGHT


@fails_without(close_score=0)
def test_a_brief_likeness_is_left_alone_even_if_it_keeps_time():
    detector = Detector()
    assert [detector.see(clip, "a") for clip in close_calls(new_rng(), 12)] == LEFT_ALONE


@fails_without(score_per_repeat=0)
def test_a_likeness_that_is_suspect_among_three_calls_is_chance_among_a_practised_speakers():
    quiet, busy, repeats = Detector(), Detector(), practised_repeats(new_rng())
    assert [quiet.see(clip, "a") for clip in repeats[-3:]] == CAUGHT
    assert {busy.see(clip, "a") for clip in repeats} == {"clear"}
    assert not busy.alerts


@fails_without(Switch(index, "_repeats", lambda *args: args[2]))
def test_a_practised_speakers_closest_repeats_are_left_alone_when_only_a_key_joins_them():
    """The key's bucket holds only those three, and cannot tell that they are the best of 47."""
    rng, detector, verdicts = new_rng(), Detector(), []
    for clip in practised_repeats(rng)[-3:]:
        verdicts.append(detector.see(clip, "a", "key"))
        for _ in range(50):
            detector.see(phrase(rng, 8), "a")
    assert verdicts == LEFT_ALONE


@fails_without(Switch(index, "_repeats", lambda *args: args[2]))
def test_close_calls_with_no_account_are_left_alone_because_they_may_be_one_persons_repeats():
    detector = Detector()
    assert [detector.see(clip, key="key") for clip in close_calls(new_rng())] == LEFT_ALONE


@fails_without(Switch(index, "_repeats", lambda *_: 48))
def test_longer_copies_with_no_account_are_still_caught():
    detector = Detector()
    assert [detector.see(clip, key="key") for clip in close_calls(new_rng(), 30)] == CAUGHT


@fails_without(alike_score=0)
def test_forty_calls_with_other_words_do_not_hide_close_calls():
    rng, detector = new_rng(), Detector()
    for _ in range(40):
        detector.see(phrase(rng), "a")
    assert [detector.see(clip, "a") for clip in close_calls(rng)] == CAUGHT


@fails_without(tight_agreement=2)
def test_copies_too_short_to_score_highly_are_caught_by_their_agreement():
    """Eight frames score 248, which with no account is too little for a close call."""
    rng, detector = new_rng(), Detector()
    clips = chain(phrase(rng, 8), lambda signs: altered(rng, signs, 4))
    assert [detector.see(clip, key="key") for clip in clips] == CAUGHT


@fails_without(candidates=HUGE)
def test_a_splice_of_many_earlier_queries_makes_only_a_few_matches():
    rng, stages = new_rng(), Stages()
    earlier = [phrase(rng, 16) for _ in range(12)]
    for clip in earlier:
        stages.see(clip, "a")
    assert 0 < len(stages.see(np.concatenate(earlier), "a")) <= 3


@fails_without(candidates=HUGE)
def test_a_query_that_is_a_little_like_many_others_costs_only_a_few_alignments():
    rng, stages = new_rng(), Stages()
    earlier = [phrase(rng, 16) for _ in range(12)]
    for clip in earlier:
        stages.see(clip, "a")
    # Each piece scores 208, which is near enough to be aligned and too little to match.
    pieces = [piece for clip in earlier for piece in (altered(rng, clip, 12), phrase(rng, 4))]
    with mock.patch.object(local_dtw, "align", wraps=local_dtw.align) as align:
        assert not stages.see(np.concatenate(pieces), "a")
    assert 0 < align.call_count <= 3


def paper_verdicts(gains):
    """Probes of one recording at those gains, all filed under one key whatever their hashes."""
    detector, verdicts = Detector("paper"), []
    recording = effects.noise(voice(1, 0.6), 20, new_rng())
    for gain, x in zip(gains, probes(recording, len(gains), sigma=1e-4), strict=True):
        clip = detector.fingerprint(gain * x)
        verdicts.append(detector(replace(clip, posting=replace(clip.posting, key=bytes(12)))))
    return verdicts


@fails_without(paper_distance=0)
def test_the_paper_profile_catches_small_perturbations():
    assert paper_verdicts(12 * [1])[-1] == "adversarial"


@fails_without(paper_distance=HUGE)
def test_the_paper_profile_does_not_join_distant_clips_that_share_a_hash():
    """The paper's distance depends on gain, so these are two clusters of six."""
    assert set(paper_verdicts(6 * [1, 0.3])) == {"clear"}
