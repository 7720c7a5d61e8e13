"""Retries and replays."""

from tests.detect.rules.switches import HUGE, fails_without
from tests.detect.rules.traffic import Detector, voice


def sent_at(*times_s):
    """A detector that has heard the same audio at one account at each of those times."""
    detector = Detector()
    for at_s in times_s:
        detector.hear(voice(1), at_s, speaker="a")
    return detector


@fails_without(retry_ms=0, max_retries=0)
def test_a_client_that_tries_again_for_a_few_minutes_is_left_alone():
    detector = sent_at(0, 2, 10, 60, 240)
    detector.finish()
    assert not detector.alerts


@fails_without(retry_ms=HUGE)
def test_the_same_audio_an_hour_later_is_a_replay():
    assert sent_at(0, 3_600).kinds == {"replay"}


@fails_without(max_retries=HUGE)
def test_replays_cannot_pass_as_retries_for_ever_by_coming_every_minute():
    assert sent_at(*range(0, 15 * 60, 60)).kinds == {"replay"}


@fails_without(hold_ms=0)
def test_a_retry_that_arrives_out_of_order_pages_nobody():
    detector = sent_at(0, 400)
    detector.tick(30)
    detector.hear(voice(1), 200, speaker="a")
    detector.finish()
    assert not detector.alerts


@fails_without(hold_ms=HUGE)
def test_a_replay_that_no_late_retry_explains_is_announced_within_minutes():
    detector = sent_at(0, 400)
    detector.tick(120)
    assert detector.kinds == {"replay"}
