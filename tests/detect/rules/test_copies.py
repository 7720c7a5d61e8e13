"""When one query is a copy of another."""

from unittest import mock

import numpy as np
from msgspec.structs import replace

from dejavox.audio import effects
from dejavox.matching import local_dtw, timing
from dejavox.stages.cluster import copies
from tests.detect.rules.switches import HUGE, Switch, fails_without
from tests.detect.rules.traffic import (
    Detector,
    Stages,
    altered,
    chain,
    new_rng,
    phrase,
    probes,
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


def busy_account(rng):
    """A detector at which the account "a" has already made 40 calls."""
    detector = Detector()
    for _ in range(40):
        detector.see(phrase(rng), "a")
    return detector


@fails_without(MATCH_SCORE=HUGE)
def test_copies_that_score_highly_are_caught_even_if_they_do_not_keep_time():
    rng, detector = new_rng(), Detector()
    clips = chain(phrase(rng, 48), lambda signs: out_of_time(altered(rng, signs, 12)))
    assert [detector.see(clip, "a") for clip in clips] == CAUGHT


@fails_without(
    Switch(timing, "keeps_time", lambda *_: True),
    MATCH_SCORE=0,
    TIGHT_AGREEMENT=0,
    STRAIGHT_SHARE=0,
    STRAIGHT_TOLERANCE_FRAMES=HUGE,
)
def test_a_customer_whose_repeats_are_close_calls_but_out_of_time_is_left_alone():
    rng, detector = new_rng(), Detector()
    clips = chain(phrase(rng, 32), lambda signs: out_of_time(altered(rng, signs, 12)))
    assert [detector.see(clip, "a") for clip in clips] == LEFT_ALONE


@fails_without(
    Switch(timing, "keeps_time", lambda *_: False),
    Switch(copies, "_weighs_close_call", lambda *_: False),
    CLOSE_SCORE=HUGE,
    FASTDTW_CALLS=0,
)
def test_close_calls_that_keep_time_are_caught_at_one_account():
    detector = Detector()
    assert [detector.see(clip, "a") for clip in close_calls(new_rng())] == CAUGHT


@fails_without(Switch(copies, "_weighs_close_call", lambda _, __, kind: kind.name == "SPEAKER"))
def test_close_calls_that_keep_time_are_caught_across_accounts():
    detector, clips = Detector(), close_calls(new_rng())
    assert [detector.see(clip, f"a{n}", "key") for n, clip in enumerate(clips)] == CAUGHT


@fails_without(STRAIGHT_TOLERANCE_FRAMES=0)
def test_close_calls_that_are_played_a_little_faster_still_keep_time():
    rng, detector = new_rng(), Detector()
    clips = chain(phrase(rng, 24), lambda signs: np.delete(altered(rng, signs, 12), 11, axis=0))
    assert [detector.see(clip, "a") for clip in clips] == CAUGHT


@fails_without(CLOSE_SCORE=0)
def test_a_brief_likeness_is_left_alone_even_if_it_keeps_time():
    detector = Detector()
    assert [detector.see(clip, "a") for clip in close_calls(new_rng(), 12)] == LEFT_ALONE


@fails_without(CLOSE_SCORE_PER_LOG_ROW=0)
def test_a_likeness_that_is_suspect_among_three_calls_is_chance_among_forty():
    rng = new_rng()
    quiet, busy, clips = Detector(), busy_account(rng), close_calls(rng)
    assert [quiet.see(clip, "a") for clip in clips] == CAUGHT
    assert [busy.see(clip, "a") for clip in clips] == LEFT_ALONE


@fails_without(Switch(copies, "_weighs_close_call", lambda *_: True))
def test_a_busy_customers_closest_calls_are_left_alone_when_they_also_share_a_hash_key():
    """The hash bucket holds only those three, and cannot tell that they are the best of 43."""
    rng = new_rng()
    detector = busy_account(rng)
    assert [detector.see(clip, "a", "key") for clip in close_calls(rng)] == LEFT_ALONE


@fails_without(TIGHT_AGREEMENT=2)
def test_copies_too_short_to_score_highly_are_caught_by_their_agreement():
    """Eight frames score 248, which at a busy account is too little for a close call."""
    rng = new_rng()
    detector, clips = busy_account(rng), chain(phrase(rng, 8), lambda s: altered(rng, s, 4))
    assert [detector.see(clip, "a") for clip in clips] == CAUGHT


@fails_without(FASTDTW_CALLS=HUGE)
def test_a_bucket_of_close_calls_costs_only_a_few_fastdtw_calls():
    rng, stages = new_rng(), Stages()
    with mock.patch.object(timing, "fastdtw", wraps=timing.fastdtw) as fastdtw:
        for _ in range(12):
            for clip in close_calls(rng, 22)[:2]:
                stages.see(clip, "a")
    assert 0 < fastdtw.call_count <= 6


@fails_without(CLUSTERS_JOINED=HUGE)
def test_a_splice_of_many_earlier_queries_makes_only_a_few_matches():
    rng, stages = new_rng(), Stages()
    earlier = [phrase(rng, 16) for _ in range(12)]
    for clip in earlier:
        stages.see(clip, "a")
    assert 0 < len(stages.see(np.concatenate(earlier), "a")) <= 3


@fails_without(MISSES=HUGE)
def test_a_query_that_is_a_little_like_many_others_costs_only_a_few_alignments():
    rng, stages = new_rng(), Stages()
    earlier = [phrase(rng, 16) for _ in range(12)]
    for clip in earlier:
        stages.see(clip, "a")
    # Each piece scores 208, which is near enough to be aligned and too little to match.
    pieces = [piece for clip in earlier for piece in (altered(rng, clip, 12), phrase(rng, 4))]
    with mock.patch.object(local_dtw, "align", wraps=local_dtw.align) as align:
        assert not stages.see(np.concatenate(pieces), "a")
    assert 0 < align.call_count <= 2


def paper_verdicts(gains):
    """Probes of one recording at those gains, all filed under one key whatever their hashes."""
    detector, verdicts = Detector("paper"), []
    recording = effects.noise(voice(1, 0.6), 20, new_rng())
    for gain, x in zip(gains, probes(recording, len(gains), sigma=1e-4), strict=True):
        clip = detector.fingerprint(gain * x)
        verdicts.append(detector(replace(clip, postings=[replace(*clip.postings, key=b"key")])))
    return verdicts


@fails_without(PAPER_DISTANCE=0)
def test_the_paper_profile_catches_small_perturbations():
    assert paper_verdicts(12 * [1])[-1] == "adversarial"


@fails_without(PAPER_DISTANCE=HUGE)
def test_the_paper_profile_does_not_join_distant_clips_that_share_a_hash():
    """The paper's distance depends on gain, so these are two clusters of six."""
    assert set(paper_verdicts(6 * [1, 0.3])) == {"clear"}
