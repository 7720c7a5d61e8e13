import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dejavox.audio import effects
from dejavox.features import harmonics, signature, sketch
from dejavox.features.analysis import analyse
from dejavox.features.fbank import fbank
from dejavox.matching import waveform
from dejavox.matching.local_dtw import align, peaks
from dejavox.matching.timing import keeps_time
from dejavox.stages.campaign import tally
from dejavox.state.hashing import number
from dejavox.thresholds import DEFAULT
from tests.support.speech import probes, voice


def signed(x):
    return signature.signature(harmonics.speech(fbank(x)).energies)


def plain_dtw(new, old):
    a, b = signature.unpack(new).astype(int), signature.unpack(old).astype(int)
    scores = np.zeros((len(b) + 1, len(a) + 2))
    for j, i in np.ndindex(len(b), len(a)):
        products = a[i] * b[j]
        marked = np.count_nonzero(a[i]) + np.count_nonzero(b[j])
        cell = (products > 0).sum() - 1.25 * (products < 0).sum() - 3 / 16 * marked
        steps = (cell + scores[j, i + 1], cell + scores[j, i] - 36, scores[j, i + 2] - 36)
        scores[j + 1, i + 2] = max(0, *steps)
    return scores.max()


POOL = signed(voice(0, 1))
frames = st.lists(st.integers(0, 31), min_size=1, max_size=12).map(
    lambda picks: b"".join(POOL[10 * n : 10 * n + 10] for n in picks)
)


@given(frames, st.lists(frames, min_size=1, max_size=3))
def test_the_compiled_local_dtw_is_the_plain_recurrence(new, olds):
    expected = [plain_dtw(new, old) for old in olds]
    assert [peak.score for peak in peaks(new, olds)] == expected
    assert [align(new, old).score for old in olds] == expected


def test_the_path_finds_a_copy_behind_other_speech():
    x = voice(1)
    found = align(signed(np.concatenate([voice(2, 1.024), x])), signed(x))
    assert found.score > 1_000
    assert set((found.new - found.old)[5:-5]) == {32}


def signs_of(clip):
    """One sample for each bit, and 0 in the frames that have none."""
    flags = np.frombuffer(clip.sketch, np.uint8, clip.frame_count)
    bits = np.unpackbits(
        np.frombuffer(clip.sketch[clip.frame_count :], np.uint8), bitorder="little"
    )
    signs = np.zeros((clip.frame_count, sketch.SAMPLES_PER_FRAME))
    signs[flags >= sketch.HAS_SIGNS] = (2.0 * bits - 1).reshape(-1, sketch.SAMPLES_PER_FRAME)
    return signs.ravel()


@pytest.mark.parametrize("shift", [0, 4, 700, 5_000])
@pytest.mark.parametrize("polarity", [1, -1])
def test_the_compiled_correlation_is_the_plain_one(shift, polarity):
    """It leaves out a word at the edge of each run of frames, so it may be a little lower."""
    x = voice(4)
    new, old = analyse(polarity * np.pad(probes(x, 1)[0], (shift, 0))).clip, analyse(x).clip
    a, b = signs_of(new), signs_of(old)
    sums = np.correlate(a, b, "full")
    by_lag = np.hypot(sums, np.gradient(sums))
    by_lag /= np.sqrt(min(map(np.count_nonzero, (a, b))))
    at = by_lag.argmax()
    rival = max(by_lag[at - 192 : at - 8].max(), by_lag[at + 8 : at + 192].max())
    plain = by_lag[at] - 0.6 * min(rival, 14)
    found = waveform.correlate(new, old, *peaks(new.signature, [old.signature]), DEFAULT)
    assert 0.9 * plain < found.z < 1.05 * plain
    assert found.z > 25


def test_the_timing_check_tells_a_change_of_speed_from_a_change_of_rhythm():
    x = voice(3)
    fifths = np.array_split(x, 5)
    uneven = np.concatenate(
        [effects.tempo(part, f) for part, f in zip(fifths, (1, 0.7, 1, 1.4, 1), strict=True)]
    )
    for other, steady in ((probes(x, 1)[0], True), (effects.speed(x, 1.02), True), (uneven, False)):
        new, old = signed(other), signed(x)
        assert keeps_time(new, old, align(new, old), DEFAULT) is steady


@given(st.lists(st.integers(0, 600), max_size=900), st.integers(0, 900))
def test_a_distinct_count_ignores_order_and_repeats(values, split):
    hashes = [number(value) for value in values]
    whole = tally.union([], hashes)
    assert tally.union(tally.union([], hashes[split:]), [*hashes[:split], *hashes]) == whole
    if len(set(values)) <= 256:
        assert tally.count_of(whole) == len(set(values))


def test_a_distinct_count_is_close_at_a_hundred_thousand():
    assert abs(tally.count_of(tally.union([], map(number, range(100_000)))) / 100_000 - 1) < 0.15
