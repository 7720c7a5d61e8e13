"""Rejected copies whose speed wavers, so that their harmonics no longer line up."""

import functools
from collections import defaultdict
from unittest import mock

import numpy as np

from dejavox.audio import effects
from dejavox.audio.decode import decode
from dejavox.features import signature
from dejavox.features.analysis import analyse
from dejavox.lab import disguises
from dejavox.lab.corpus import distinct, read_corpus
from dejavox.matching import local_dtw, pitch_shift
from dejavox.thresholds import DEFAULT
from tests.detect.rules.switches import HUGE, fails_without
from tests.detect.rules.traffic import Detector, new_rng, rules, voice
from tests.support import need
from tests.support.speech import CORPUS, manifest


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
    assert pitch_shift.scores(slow, fast, DEFAULT).in_order > itself / 3


@fails_without(clear_sign=0)
def test_the_bands_that_are_marked_at_another_pitch_are_seldom_wrong():
    """Each copy is faster by two pitch steps. A wrong band costs more than a right one earns."""
    speed, wrong, marked = np.exp(0.06), 0, 0
    for n in range(24):
        slow, fast = (analyse(x).clip.signature for x in (voice(n), effects.speed(voice(n), speed)))
        with mock.patch.object(local_dtw, "score_in_any_order") as score:
            pitch_shift.scores(slow, fast, rules().thresholds)
        at_each_pitch, _ = score.call_args.args
        signs, mask, _ = local_dtw.expand(signature.words(fast))[:, :50]
        same_moments = np.rint(speed * np.arange(50)).astype(int)
        moved_signs, moved_mask, _ = at_each_pitch[len(at_each_pitch) // 2 + 2][:, same_moments]
        both = mask & moved_mask
        wrong += np.unpackbits(((signs ^ moved_signs) & both).view(np.uint8)).sum()
        marked += np.unpackbits(both.view(np.uint8)).sum()
    assert wrong / marked < 0.133


@fails_without(shift_gain=HUGE, shifted_copies=HUGE, shift_steps=0)
def test_rejected_copies_at_different_speeds_are_probing():
    assert kinds_from(at_speeds((0.9, 0.96, 1.1, 1.03))) == {"probing"}


def test_rejected_copies_whose_speed_wavers_are_probing_within_six_queries():
    rng = new_rng()
    assert kinds_from(disguises.wavering(voice(1, 1.2), rng, []) for _ in range(6)) == {"probing"}


@fails_without(shift_share=HUGE)
def test_rejected_copies_in_reordered_pieces_at_different_speeds_are_probing():
    rng, reordered = new_rng(), disguises.reordering(100)
    clips = at_speeds((0.9, 1.06, 0.94, 1.1, 0.98, 1.02))
    assert kinds_from(reordered(x, rng, []) for x in clips) == {"probing"}


def test_a_caller_who_is_never_rejected_does_not_pay_for_the_search():
    assert not kinds_from(at_speeds((0.9, 0.96, 1.1, 1.03)), accepted=True)


@fails_without(shifted_copies=1)
def test_three_repeats_with_one_tune_at_different_pitches_are_not_enough():
    assert not kinds_from(at_speeds((0.9, 1, 1.1)))


def test_rejected_calls_that_are_no_copies_page_nobody():
    assert not kinds_from(voice(n, 1.2) for n in range(10))


@fails_without(shift_frames=HUGE)
def test_a_rejected_caller_who_says_a_new_long_sentence_each_time_pages_nobody():
    """In enough of one person's speech, most frames have a likeness somewhere."""
    paths = defaultdict(dict)
    for row in manifest("sentences"):
        paths[row["speaker"]][row["recording"]] = CORPUS / row["path"]
    for own in paths.values():
        assert not kinds_from(decode(path.read_bytes()) for path in list(own.values())[:10])


@functools.cache
def takes_of_each_word():
    """For each of the practised speakers, without the silence around the words."""
    repeats = CORPUS.with_name("repeats")
    need(repeats.is_dir(), "the speech corpus in ../shared/repeats")
    takes = defaultdict(lambda: defaultdict(list))
    for clip in distinct(read_corpus(repeats)):
        if clip.set == "commands" and (len(own := takes[clip.speaker]) < 16 or clip.phrase in own):
            x = clip.samples()
            first, *_, last = np.flatnonzero(np.abs(x) > np.abs(x).max() / 10)
            own[clip.phrase].append(x[max(first - 400, 0) : last + 400])
    return [list(own.values()) for own in takes.values()]


@fails_without(shift_gain=0)
def test_a_caller_who_is_rejected_ten_times_on_one_word_pages_nobody():
    assert not any(kinds_from(takes) for words in takes_of_each_word() for takes in words)


@fails_without(shift_share=0)
def test_a_rejected_caller_who_reads_out_four_words_in_ever_new_orders_pages_nobody():
    rng = new_rng()
    for words in takes_of_each_word():
        for first in range(0, len(words), 4):
            calls = zip(*words[first : first + 4], strict=False)
            assert not kinds_from(np.concatenate([c[i] for i in rng.permutation(4)]) for c in calls)
