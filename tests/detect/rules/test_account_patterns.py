"""Patterns at one account."""

import itertools

import numpy as np

from tests.detect.rules.switches import HUGE, fails_without
from tests.detect.rules.traffic import Detector, altered, new_rng, phrase, probes, voice


def findings_from_pairs(count, between=0):
    """Each pair is two near copies of a new recording. Other queries come between the pairs."""
    detector, others = Detector(), (voice(n, 1) for n in itertools.count(100))
    for n in range(count):
        for x in (*itertools.islice(others, between if n else 0), *probes(voice(n, 1.5), 2)):
            detector.hear(x, speaker="a")
    return detector.kinds


@fails_without(pairs_in_a_burst=HUGE, burst_queries=1, pair_share=1)
def test_four_pairs_in_a_row_are_probing():
    assert findings_from_pairs(4) == {"probing"}


@fails_without(pairs_in_a_burst=1)
def test_three_retries_through_another_encoder_are_left_alone():
    assert not findings_from_pairs(3)


@fails_without(burst_queries=HUGE, pairs_in_a_bucket=2)
def test_a_pair_now_and_then_is_left_alone():
    assert not findings_from_pairs(5, between=4)


@fails_without(pairs_in_a_bucket=HUGE)
def test_eight_pairs_are_probing_even_if_they_are_too_far_apart_to_be_a_burst():
    assert findings_from_pairs(8, between=4) == {"probing"}


@fails_without(pair_share=0)
def test_calls_that_share_only_a_prompt_are_not_pairs():
    """Each of six menus is heard before two of the customer's calls."""
    rng, detector = new_rng(), Detector()
    for menu in [phrase(rng, 30) for _ in range(6)]:
        for _ in range(2):
            detector.see(np.concatenate([altered(rng, menu, 1), phrase(rng, 70)]), "a")
    assert not detector.alerts
