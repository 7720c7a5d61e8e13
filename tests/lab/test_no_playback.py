"""What is stored cannot be played back as speech. A recogniser stands in for the listener."""

import importlib.util
import re

import numpy as np
import pytest
import scipy.signal
import soxr

from dejavox.audio import RATE
from dejavox.features import signature, sketch
from dejavox.features.analysis import analyse
from tests.support import need
from tests.support.speech import real

SKETCH_RATE = 4_000


@pytest.fixture(scope="module")
def transcribe():
    need(importlib.util.find_spec("torch"), "the lab extra")
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained("openai/whisper-base")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-base")

    def words(clips):
        """Short words are left out, because a recogniser guesses them from nothing."""
        heard = processor(clips, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = model.generate(heard, language="en", max_new_tokens=40)
        texts = processor.batch_decode(tokens, skip_special_tokens=True)
        return [set(re.findall(r"[a-z]{4,}", text.lower())) for text in texts]

    return words


def is_faint(clip):
    return np.frombuffer(clip.sketch, np.uint8, clip.frame_count) & sketch.FAINT > 0


def sketch_as_audio(clip):
    """The signs, with the frames that are flagged as faint turned down."""
    flags = np.frombuffer(clip.sketch, np.uint8, clip.frame_count)
    signs = np.unpackbits(
        np.frombuffer(clip.sketch[clip.frame_count :], np.uint8), bitorder="little"
    )
    frames = np.zeros((clip.frame_count, sketch.SAMPLES_PER_FRAME))
    frames[flags >= sketch.HAS_SIGNS] = (signs - 0.5).reshape(-1, sketch.SAMPLES_PER_FRAME)
    frames[is_faint(clip)] /= 10
    return soxr.resample(frames.ravel(), SKETCH_RATE, RATE) / 2


def both_as_audio(clip):
    """A vocoder: the sketch and a little noise, shaped by the signature's loud and quiet bands."""
    source = sketch_as_audio(clip)
    level = np.repeat(np.where(is_faint(clip), 0.1, 1), len(source) // clip.frame_count)
    source += 0.05 * level * np.random.default_rng(0).standard_normal(len(source))
    hz, _, spectra = scipy.signal.stft(source, RATE, nperseg=1024)
    signs = signature.unpack(clip.signature).reshape(-1, 4, 16).transpose(0, 2, 1).reshape(-1, 64)
    mel = np.where(hz < 1000, hz * 0.015, 15 + np.log(np.maximum(hz, 1) / 1000) * 27 / np.log(6.4))
    band = np.interp(mel, [2.3, 33.1], [0, 63]).round().astype(int)
    spectra[:, : len(signs)] *= 2.0 ** signs.T[band] * (hz < 3_600)[:, None]
    return scipy.signal.istft(spectra, RATE)[1]


def plain_signs(x):
    """One bit a sample at the same rate, but with the formants left in."""
    narrow = soxr.resample(np.diff(x), RATE, SKETCH_RATE)
    envelope = scipy.signal.oaconvolve(np.abs(narrow), np.hanning(256), "same")
    return soxr.resample(np.sign(narrow) * envelope / envelope.max() / 2, SKETCH_RATE, RATE)


def test_a_recogniser_gets_no_words_from_a_sketch_and_few_from_a_vocoder(transcribe):
    speech = [x[: 6 * RATE] for x in real("sentences", 60)[::10]]
    clips, said = [analyse(x).clip for x in speech], transcribe(speech)

    def share_recovered(renderings):
        heard = transcribe(list(renderings))
        return sum(len(a & b) for a, b in zip(said, heard, strict=True)) / sum(map(len, said))

    assert share_recovered(map(plain_signs, speech)) > 0.2
    assert share_recovered(map(sketch_as_audio, clips)) == 0
    assert share_recovered(map(both_as_audio, clips)) < 0.1
