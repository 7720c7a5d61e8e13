"""Rejected copies whose speed wavers, so that their harmonics no longer line up."""

from dejavox.audio import effects
from dejavox.features.analysis import analyse
from dejavox.lab import disguises
from dejavox.matching import local_dtw, pitch_shift
from tests.detect.rules.switches import HUGE, fails_without
from tests.detect.rules.traffic import Detector, new_rng, voice


def kinds_from(clips, accepted=False):
    detector = Detector()
    for n, x in enumerate(clips):
        detector.hear(x, n, speaker="a", accepted=accepted)
    return detector.kinds


def at_speeds(speeds):
    return [effects.speed(voice(1, 1.2), speed) for speed in speeds]


def test_moving_the_pitch_back_recovers_most_of_a_faster_copys_score():
    slow, fast = (analyse(x).clip.signature for x in at_speeds((0.95, 1.05)))
    itself, straight = (peak.score for peak in local_dtw.peaks(slow, [slow, fast]))
    assert straight < itself / 8
    assert pitch_shift.score(slow, fast) > itself / 3


@fails_without(SHIFT_GAIN=HUGE, SHIFTED_COPIES=HUGE)
def test_rejected_copies_at_different_speeds_are_probing():
    assert kinds_from(at_speeds((0.9, 0.96, 1.1, 1.03))) == {"probing"}


def test_rejected_copies_whose_speed_wavers_are_probing_within_six_queries():
    rng = new_rng()
    assert kinds_from(disguises.wavering(voice(1, 1.2), rng, []) for _ in range(6)) == {"probing"}


def test_rejected_copies_in_reordered_pieces_at_different_speeds_are_probing():
    rng, reordered = new_rng(), disguises.reordering(200)
    clips = at_speeds((0.9, 1.06, 0.94, 1.1, 0.98, 1.02))
    assert kinds_from(reordered(x, rng, []) for x in clips) == {"probing"}


def test_a_caller_who_is_never_rejected_does_not_pay_for_the_search():
    assert not kinds_from(at_speeds((0.9, 0.96, 1.1, 1.03)), accepted=True)


@fails_without(SHIFTED_COPIES=1)
def test_three_repeats_with_one_tune_at_different_pitches_are_not_enough():
    assert not kinds_from(at_speeds((0.9, 1, 1.1)))


@fails_without(SHIFT_GAIN=0)
def test_rejected_calls_that_are_no_copies_page_nobody():
    assert not kinds_from(voice(n, 1.2) for n in range(10))
