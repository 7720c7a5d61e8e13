"""What a bucket keeps. A posting is compared with every row, so rows and frames are its cost."""

import numpy as np

from dejavox.features import signature
from dejavox.stages.cluster import eviction
from tests.detect.rules.switches import HUGE, Switch, fails_without
from tests.detect.rules.traffic import Detector, Stages, altered, new_rng, pause, phrase

MINUTE_FRAMES = 1_875


def third_probes_verdict(between, frames=60):
    """Three probes go to one account, with that many other queries between each and the next."""
    rng, detector = new_rng(), Detector()
    recording = phrase(rng, frames)
    for _ in range(2):
        detector.see(altered(rng, recording, 1), "a")
        for _ in range(between):
            detector.see(phrase(rng, frames), "a")
    return detector.see(altered(rng, recording, 1), "a")


@fails_without(HASH_BUCKET_ROWS=HUGE)
def test_a_popular_hash_key_stays_cheap():
    rng, stages = new_rng(), Stages()
    for _ in range(40):
        stages.see(phrase(rng), key="key")
    assert len(stages.rows("key")) <= 16


@fails_without(SPEAKER_BUCKET_ROWS=HUGE)
def test_a_busy_account_stays_cheap():
    rng, stages = new_rng(), Stages()
    for _ in range(70):
        stages.see(phrase(rng), "a")
    assert len(stages.rows("a")) <= 48


@fails_without(SPEAKER_BUCKET_ROWS=16)
def test_probes_with_forty_genuine_queries_between_them_are_caught():
    assert third_probes_verdict(between=40) == "suspect"


@fails_without(Switch(eviction, "_least_useful", lambda rows, _: rows[-1]))
def test_two_probes_that_have_matched_outlast_any_number_of_other_queries():
    rng, detector = new_rng(), Detector()
    first, second, third = (altered(rng, x, 1) for x in [phrase(rng)] * 3)
    for clip in (first, second, *(phrase(rng) for _ in range(100))):
        detector.see(clip, "a")
    assert detector.see(third, "a") == "suspect"


@fails_without(FRAMES_PER_ROW=HUGE)
def test_an_account_of_long_clips_costs_no_more_than_a_full_bucket_of_four_second_ones():
    rng, stages = new_rng(), Stages()
    for _ in range(20):
        stages.see(phrase(rng, 500), "a")
    assert sum(signature.frame_count(row.features) for row in stages.rows("a")) <= 48 * 128


@fails_without(FEWEST_ROWS=1)
def test_probes_of_a_minute_each_are_caught_with_three_decoys_between_them():
    assert third_probes_verdict(between=3, frames=MINUTE_FRAMES) == "suspect"


@fails_without(UNSCORABLE_ROWS=HUGE)
def test_a_flood_of_silence_neither_grows_a_bucket_nor_pushes_speech_out():
    rng, stages = new_rng(), Stages()
    recording = phrase(rng)
    stages.see(recording, "a")
    for _ in range(80):
        stages.see(pause(0), "a")
    assert len(stages.rows("a")) <= 1 + 32
    assert stages.see(altered(rng, recording, 1), "a")


def rows_after_a_flood(bands):
    rng, stages = new_rng(), Stages()
    recording = phrase(rng)
    matched = [bool(stages.see(altered(rng, recording, bands), "a")) for _ in range(55)]
    assert all(matched[1:])
    return len(stages.rows("a"))


@fails_without(FLOOD_POSTINGS=HUGE, FLOOD_TIGHT_SHARE=2)
def test_a_flood_of_tight_copies_is_matched_with_two_rows():
    assert rows_after_a_flood(bands=1) <= 2


@fails_without(FLOOD_POSTINGS=HUGE, FLOOD_LOOSE_SHARE=2, FLOOD_LOOSE_COPIES=HUGE)
def test_a_flood_of_loose_copies_is_matched_with_four_rows():
    assert rows_after_a_flood(bands=6) <= 4


@fails_without(FLOOD_LOOSE_COPIES=1)
def test_a_disguised_query_that_is_like_only_one_recent_copy_joins_the_flood():
    rng, detector = new_rng(), Detector()
    flood = [altered(rng, x, 6) for x in [phrase(rng)] * 55]
    for clip in flood:
        detector.see(clip, "a")
    assert detector.see(altered(rng, flood[-4], 14), "a") == "adversarial"


def verdict_on_probing_behind_a_prompt(bands):
    """Every call begins with a prompt, and so falls in one bucket. Five callers follow a probe."""
    rng, detector = new_rng(), Detector()
    prompt, recording = phrase(rng, 30), phrase(rng, 70)
    for n in range(63):
        is_probe = n in (50, 56, 62)
        own = altered(rng, recording, 1) if is_probe else phrase(rng, 70)
        verdict = detector.see(np.concatenate([altered(rng, prompt, bands), own]), f"a{n}", "key")
    return verdict


@fails_without(FLOOD_TIGHT_SHARE=0)
def test_callers_who_share_a_clean_prompt_do_not_replace_a_probe():
    assert verdict_on_probing_behind_a_prompt(bands=1) == "suspect"


@fails_without(FLOOD_LOOSE_SHARE=0)
def test_callers_who_share_a_noisy_prompt_do_not_replace_a_probe():
    assert verdict_on_probing_behind_a_prompt(bands=6) == "suspect"
