"""The paper's fifteen kinds of distortion and three more, as named settings.

A variant of a query is made by one setting, or by several joined with " + ". Calibration files
hold these names, so a setting whose effect changes needs a new name.

A variant that begins with "both: " is made of the enrolment's audio too. A genuine score then
survives distortions that are harsh enough to drown a perturbation.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.signal
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
from numpy.typing import NDArray

from dejavox.audio import RATE, Samples, effects
from dejavox.audio.effects import as_samples
from dejavox.errors import needs_extra

UNDISTORTED = "none"
BOTH = "both: "
BURIED_SNRS_DB = (5, 8, 12)

_FRAME, _HOP = 512, 256
# Anything shorter is padded, so that every distortion has a few frames to work on.
_SHORTEST = 4 * _FRAME
# A frame counts as a pause from about 15 dB under the loud ones.
_PAUSE = 0.03


class Setting(NamedTuple):
    kind: str
    apply: Callable[[Samples, Generator], Samples]


def distort(x: Samples, variant: str, rng: Generator) -> Samples:
    if variant != UNDISTORTED and len(x) < _SHORTEST:
        x = np.pad(x, (0, _SHORTEST - len(x)))
    for setting in steps(variant):
        x = setting.apply(x, rng)
    return x


def steps(variant: str) -> list[Setting]:
    """Return the settings that make up a variant. Raises `KeyError` for an unknown name."""
    names = [] if variant == UNDISTORTED else variant.removeprefix(BOTH).split(" + ")
    return [SETTINGS[name] for name in names]


def of_the_enrolment(variant: str) -> str:
    """Return the variant to apply to the enrolment when a query has this variant."""
    return variant if variant.startswith(BOTH) else UNDISTORTED


def _quantise(x: Samples, rng: Generator, bits: int) -> Samples:
    return as_samples(np.rint(x * 2 ** (bits - 1)) / 2 ** (bits - 1))


def _flac(x: Samples, rng: Generator) -> Samples:
    """Simulate 8-bit FLAC, which is lossless and so only drops the samples' low bits."""
    return as_samples(np.floor(x * 128) / 128)


def _codec(x: Samples, rng: Generator, codec: str) -> Samples:
    return effects.through(x, codec)


def _resample(x: Samples, rng: Generator, rate: int) -> Samples:
    return as_samples(soxr.resample(soxr.resample(x, RATE, rate), rate, RATE))


def _keep_frequencies(x: Samples, keep: Callable[[NDArray[Any]], NDArray[Any]]) -> Samples:
    size = scipy.fft.next_fast_len(len(x), real=True)
    spectrum = scipy.fft.rfft(x, size) * keep(scipy.fft.rfftfreq(size, 1 / RATE))
    return as_samples(scipy.fft.irfft(spectrum, size)[: len(x)])


def _band_pass(x: Samples, rng: Generator, low: int, high: int) -> Samples:
    return _keep_frequencies(x, lambda hz: (low <= hz) & (hz <= high))


def _drop_frequencies(x: Samples, rng: Generator, least: int, most: int, width: int) -> Samples:
    centres = rng.uniform(0, RATE / 2, (rng.integers(least, most + 1), 1))
    return _keep_frequencies(x, lambda hz: np.abs(hz - centres).min(axis=0) > width / 2)


def _smooth(x: Samples, rng: Generator, width: int) -> Samples:
    return as_samples(scipy.ndimage.uniform_filter1d(x, width))


def _noise(x: Samples, rng: Generator, snr_db: float) -> Samples:
    return effects.noise(x, snr_db, rng)


def _bury(x: Samples, rng: Generator, snr_db: float) -> Samples:
    """Add white noise `snr_db` below the level of the speech.

    Pauses are excluded from that level, or added silence would weaken the noise.
    """
    power = np.square(x[: len(x) // _HOP * _HOP]).reshape(-1, _HOP).mean(axis=1)
    loud = power @ power / (power.sum() + 1e-30)
    is_speech = power / (power + _PAUSE * loud + 1e-30)
    level = np.sqrt(power @ is_speech / (is_speech.sum() + 1e-30))
    return _dither(x, rng, level * 10 ** (-snr_db / 20))


def _dither(x: Samples, rng: Generator, sigma: float) -> Samples:
    return x + rng.standard_normal(len(x), np.float32) * np.float32(sigma)


def _reverberate(x: Samples, rng: Generator, least_s: float, most_s: float) -> Samples:
    return effects.room(x, rng.uniform(least_s, most_s), rng)


def _either_way(rng: Generator, most: float) -> float:
    """Draw a factor of 1 ± d, where d is uniform between `most / 2` and `most`."""
    return float(1 + rng.choice([-1, 1]) * rng.uniform(most / 2, most))


def _speed(x: Samples, rng: Generator, most: float) -> Samples:
    return effects.speed(x, _either_way(rng, most))


def _tempo(x: Samples, rng: Generator, least: float, most: float) -> Samples:
    return effects.tempo(x, rng.uniform(least, most))


def _pitch(x: Samples, rng: Generator, most: float) -> Samples:
    factor = _either_way(rng, most)
    return effects.tempo(effects.speed(x, factor), 1 / factor)[: len(x)]


def _clip(x: Samples, rng: Generator, share: float) -> Samples:
    limit = share * np.abs(x).max()
    return as_samples(np.clip(x, -limit, limit))


def _drop_chunks(x: Samples, rng: Generator, least: int, most: int) -> Samples:
    x = x.copy()
    for length in rng.integers(100, 1001, rng.integers(least, most + 1)):
        start = rng.integers(len(x) - length)
        x[start : start + length] = 0
    return x


def _cut_chunks(x: Samples, rng: Generator, per_second: float) -> Samples:
    """Remove random chunks, close the gaps, and loop the clip to keep its length."""
    count = int(per_second * len(x) / RATE) + 1
    kept = _drop_chunks(np.ones_like(x), rng, count, count) > 0
    return np.resize(x[kept], len(x))


def _shuffle(x: Samples, rng: Generator, seconds: float) -> Samples:
    size = int(seconds * RATE)
    cuts = np.cumsum(rng.integers(size * 2 // 3, size * 4 // 3, 2 * len(x) // size))
    parts = np.split(x, cuts[cuts < len(x)])
    return np.concatenate([parts[index] for index in rng.permutation(len(parts))])


def _reverse(x: Samples, rng: Generator) -> Samples:
    return x[::-1].copy()


def _gate(x: Samples, rng: Generator, level_db: float) -> Samples:
    """Attenuate every spectrogram bin whose power is under `level_db`, relative to the mean."""
    spectrum = scipy.signal.stft(x, nperseg=_FRAME)[2]
    power = np.abs(spectrum) ** 2
    gains = power / (power + power.mean() * 10 ** (level_db / 10) + 1e-30)
    return as_samples(scipy.signal.istft(spectrum * gains)[1][: len(x)])


def _waver(x: Samples, rng: Generator, most_db: float) -> Samples:
    """Apply a gain that moves to a new random value ten times a second."""
    knots = np.arange(0, len(x) + RATE // 10, RATE // 10)
    gains = 10 ** (rng.uniform(-most_db, most_db, len(knots)) / 20)
    return as_samples(x * np.interp(np.arange(len(x)), knots, gains))


def _keep_start(x: Samples, rng: Generator, share: float) -> Samples:
    return x[: int(share * len(x))]


def _shift(x: Samples, rng: Generator, least_s: float, most_s: float) -> Samples:
    """Shift the clip circularly, by a random amount in either direction."""
    return np.roll(x, int(rng.choice([-1, 1]) * rng.uniform(least_s, most_s) * RATE))


def _griffin_lim(x: Samples, rng: Generator, bands: int) -> Samples:
    with needs_extra("models"):
        import librosa

    filters, inverse = _mel_pair(bands)
    mel = filters @ np.abs(librosa.stft(x, n_fft=_FRAME, hop_length=_HOP))
    magnitudes = np.maximum(inverse @ mel, 0)
    return as_samples(
        librosa.griffinlim(magnitudes, n_iter=16, hop_length=_HOP, length=len(x), random_state=rng)
    )


@functools.cache
def _mel_pair(bands: int) -> tuple[NDArray[Any], NDArray[Any]]:
    import librosa

    filters = librosa.filters.mel(sr=RATE, n_fft=_FRAME, n_mels=bands)
    return filters, np.linalg.pinv(filters)


def _lpc(x: Samples, rng: Generator, order: int) -> Samples:
    """Resynthesise the clip by exciting each frame's all-pole (LPC) envelope with noise."""
    window = np.sqrt(np.hanning(_FRAME + 1)[:-1])
    frames = sliding_window_view(np.pad(x, (_HOP, _FRAME)), _FRAME)[::_HOP] * window
    lags = scipy.fft.irfft(np.abs(scipy.fft.rfft(frames, 2 * _FRAME)) ** 2)[:, : order + 1]
    lags[:, 0] += 1e-6 * lags[:, 0] + 1e-12  # Keeps silence and pure tones solvable.
    poles = np.linalg.solve(scipy.linalg.toeplitz(lags[:, :-1]), lags[:, 1:, None])[..., 0]
    gains = np.sqrt((lags[:, 0] - (poles * lags[:, 1:]).sum(axis=1)) / _HOP)
    envelopes = gains[:, None] / scipy.fft.rfft(np.c_[np.ones(len(poles)), -poles], _FRAME)
    made = scipy.fft.irfft(scipy.fft.rfft(rng.standard_normal(frames.shape)) * envelopes) * window
    return as_samples((made[1:, :_HOP] + made[:-1, _HOP:]).ravel()[: len(x)])


def _setting(kind: str, function: Callable[..., Samples], *levels: object) -> Setting:
    return Setting(kind, lambda x, rng: function(x, rng, *levels))


SETTINGS = {
    "quantise 7 bits": _setting("Quantization", _quantise, 7),
    "quantise 8 bits": _setting("Quantization", _quantise, 8),
    "8-bit FLAC": _setting("Codec", _flac),
    "MP3": _setting("Codec", _codec, "mp3"),
    "resample 8 kHz": _setting("Resample", _resample, 8_000),
    "band 100-4000 Hz": _setting("Filtering", _band_pass, 100, 4_000),
    "smooth 5 samples": _setting("Smoothing", _smooth, 5),
    "noise 1 dB": _setting("Noisifier", _noise, 1),
    "noise 10 dB": _setting("Noisifier", _noise, 10),
    "noise 20 dB": _setting("Noisifier", _noise, 20),
    "dither": _setting("Noisifier", _dither, 30 / 32768),
    "room": _setting("Reverber", _reverberate, 0.2, 0.6),
    "small room": _setting("Reverber", _reverberate, 0.02, 0.06),
    "speed 3%": _setting("TimeScale", _speed, 0.03),
    "faster tempo": _setting("TimeScale", _tempo, 1.3, 1.6),
    "slower tempo": _setting("TimeScale", _tempo, 0.7, 0.85),
    "clip 30%": _setting("Clip", _clip, 0.3),
    "drop 50-150 chunks": _setting("DropChunk", _drop_chunks, 50, 150),
    "drop 5-15 chunks": _setting("DropChunk", _drop_chunks, 5, 15),
    "cut chunks": _setting("DropChunk", _cut_chunks, 6.5),
    "first 50%": _setting("DropChunk", _keep_start, 0.5),
    "first 80%": _setting("DropChunk", _keep_start, 0.8),
    "drop 10-15 bands": _setting("DropFreq", _drop_frequencies, 10, 15, 400),
    "pitch 3%": _setting("PitchShift", _pitch, 0.03),
    "shift": _setting("TimeShift", _shift, 0.05, 0.6),
    "Griffin-Lim 40 bands": _setting("GriffinLim", _griffin_lim, 40),
    "LPC order 20": _setting("LPC", _lpc, 20),
    # Not in the paper. A voice survives these, and a perturbation tuned to one recording does not.
    "shuffle 300 ms": _setting("Reorder", _shuffle, 0.3),
    "shuffle 100 ms": _setting("Reorder", _shuffle, 0.1),
    "reverse": _setting("Reorder", _reverse),
    "gate": _setting("Gate", _gate, -10),
    "waver": _setting("Gain", _waver, 6),
    **{f"bury {snr_db} dB": _setting("Noisifier", _bury, snr_db) for snr_db in BURIED_SNRS_DB},
}
