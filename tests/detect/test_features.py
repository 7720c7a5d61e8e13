import librosa
import numpy as np
import pytest

from dejavox.audio import effects
from dejavox.features import anchors, harmonics, signature, tones
from dejavox.features.adlsh import ad_lsh
from dejavox.features.analysis import analyse
from dejavox.features.clip import concatenate
from dejavox.features.fbank import fbank, paper_fbank, telephone_fbank
from dejavox.features.narrowband import narrowband
from tests.support.speech import voice


def test_fbank_is_librosas():
    x = effects.noise(voice(1, 3), 30, np.random.default_rng(0))
    paper, telephone = paper_fbank(x), fbank(x)
    options = {"y": x, "sr": 16_000, "n_fft": 2048, "hop_length": 512, "window": "hann"}
    expected = librosa.feature.melspectrogram(**options, n_mels=32, center=False)
    np.testing.assert_allclose(paper, np.log(expected.T + 1e-10), atol=1e-3)
    expected = librosa.feature.melspectrogram(**options, n_mels=64, fmin=120, fmax=3600)
    # Where a frame overhangs the clip, the change of rate rounds the clip's abrupt edge.
    np.testing.assert_allclose(telephone[3:-3], expected.T[3:-3], rtol=1e-3)
    assert telephone.shape == expected.T.shape


def test_a_loud_sound_above_the_telephone_band_is_not_folded_into_it():
    inside, above = (fbank(effects.tone(hz, 1, 1))[4:-4].max() for hz in (3_000, 4_500))
    assert above < inside * 1e-9


@pytest.mark.parametrize(
    ("samples", "frames"), [(1, 0), (2047, 0), (2048, 1), (2559, 1), (2560, 2)]
)
def test_the_paper_uses_whole_frames_only(samples, frames):
    assert paper_fbank(np.ones(samples, np.float32)).shape == (frames, 32)


def test_ad_lsh_known_answer():
    # Scaled to ±1, the bands' means are -1/3, +1/3, 0 and -1/6.
    bands = [[0, 0, 6], [1, 5, 5], [-2, 0, 2], [10, 14, 11]]
    assert ad_lsh(np.array(bands, np.float32).T) == "0110"


@pytest.mark.parametrize("seed", range(5))
def test_ad_lsh_is_algorithm_1(seed):
    features = paper_fbank(voice(seed)).astype(float)
    low, high = features.min(axis=0), features.max(axis=0)
    means = (2 * (features - low) / (high - low) - 1).mean(axis=0)
    assert ad_lsh(features.astype(np.float32)) == "".join("1" if m >= 0 else "0" for m in means)
    assert len(means) == 32


def pattern(x):
    return harmonics.speech(fbank(x))


def test_gain_changes_no_signature():
    loud, quiet = (
        signature.unpack(signature.signature(pattern(voice(2) * g).energies)) for g in (1, 0.125)
    )
    assert np.mean(loud == quiet) > 0.999
    assert 0.2 < np.mean(loud != 0) <= 1


def anchors_of(x, secret):
    speech = pattern(x)
    return anchors.anchors(speech.energies, speech.level, anchors.projections(secret))


def keys(x, secret=b"a"):
    return {(anchor.family, anchor.symbols) for anchor in anchors_of(x, secret)}


def test_anchored_keys_survive_padding_and_depend_on_the_secret():
    x = voice(3, 3)
    assert keys(x) & keys(np.pad(x, (5_000, 3_000)))
    assert not keys(x) & keys(x, b"b")
    assert not keys(x) & keys(voice(4, 3))


def test_a_long_clip_has_anchors_all_along():
    found = anchors_of(voice(5, 30), b"a")
    frames = [0, *(anchor.frame for anchor in found), 30 * 31]
    assert max(np.diff(frames)) < 4 * 31


@pytest.mark.parametrize(
    "sound",
    [
        np.zeros(48_000, np.float32),
        effects.tone(440, 3, 0.5),
        np.pad(effects.tone(697, 0.3, 0.2) + effects.tone(1209, 0.3, 0.2), 8_000),
        np.random.default_rng(0).normal(0, 0.1, 48_000).astype(np.float32),
    ],
    ids=["silence", "tone", "keypad", "hiss"],
)
def test_what_is_not_speech(sound):
    assert pattern(sound) is None


def test_a_loud_tone_does_not_hide_speech():
    assert pattern(voice(6) * 0.3 + effects.tone(1000, 2, 0.5)) is not None


@pytest.mark.parametrize("at", [0, 7, 30, 63])
def test_a_clip_can_be_cut_anywhere_and_joined_again(at):
    clip = analyse(voice(7)).clip
    before, after = clip.part(0, at), clip.part(at, clip.frame_count)
    assert concatenate([before, after]) == clip
    assert clip.blank(0, at).part(at, clip.frame_count) == after
    assert clip.blank(at, clip.frame_count).part(at, clip.frame_count).voiced_bands == 0


@pytest.mark.parametrize(("start", "stop"), [(0, 100), (5_000, 7_100), (15_900, 16_000)])
def test_a_frame_is_intact_if_silencing_left_its_energies_alone(start, stop):
    samples = narrowband(effects.noise(voice(8), 0, np.random.default_rng(0)))
    silenced = samples.copy()
    silenced[start:stop] = 0
    is_same = (telephone_fbank(samples) == telephone_fbank(silenced)).all(axis=1)
    np.testing.assert_array_equal(tones.intact_frames(samples, silenced), is_same)


def test_only_intact_frames_are_searched_for_movement():
    energies = fbank(voice(9))
    assert harmonics.speech(energies, sustained=False).voiced.any()
    assert not harmonics.speech(energies, sustained=False, intact=False).voiced.any()
