"""Two telephone components that come only as C libraries: a G.729 codec and RNNoise."""

import ctypes
import ctypes.util
import importlib.util
from functools import cache
from pathlib import Path

import numpy as np
import soxr

from dejavox.audio import RATE, Samples, effects


@cache
def bcg729() -> ctypes.CDLL | None:
    """Load Belledonne's G.729 library, if it is installed."""
    name = ctypes.util.find_library("bcg729")
    return ctypes.CDLL(name) if name else None


@cache
def rnnoise() -> ctypes.CDLL | None:
    """Load Xiph's RNNoise from the `pyrnnoise` package, if that is installed."""
    package = importlib.util.find_spec("pyrnnoise")
    folder = Path(package.origin).parent if package and package.origin else None
    return (
        next((ctypes.CDLL(str(path)) for path in folder.glob("*rnnoise.[sd]*")), None)
        if folder
        else None
    )


def through_g729(x: Samples) -> Samples:
    """Encode at 8 kbit/s and decode again."""
    library = bcg729()
    assert library
    library.initBcg729EncoderChannel.restype = ctypes.c_void_p
    library.initBcg729DecoderChannel.restype = ctypes.c_void_p
    encoder = ctypes.c_void_p(library.initBcg729EncoderChannel(0))
    decoder = ctypes.c_void_p(library.initBcg729DecoderChannel())
    frames = (_frames(x, 8_000, 80).clip(-1, 1) * 32_767).astype(np.int16)
    bits, size = ctypes.create_string_buffer(10), ctypes.c_uint8()
    for frame in frames:
        library.bcg729Encoder(encoder, frame.ctypes, bits, ctypes.byref(size))
        library.bcg729Decoder(decoder, bits, size, 0, 0, 0, frame.ctypes)
    library.closeBcg729EncoderChannel(encoder)
    library.closeBcg729DecoderChannel(decoder)
    return effects.as_samples(soxr.resample(frames.ravel() / 32_767, 8_000, RATE))


def suppress_noise(x: Samples) -> Samples:
    library = rnnoise()
    assert library
    library.rnnoise_create.restype = ctypes.c_void_p
    state, frames = ctypes.c_void_p(library.rnnoise_create(None)), _frames(x, 48_000, 480) * 32_767
    for frame in frames:
        library.rnnoise_process_frame(state, frame.ctypes, frame.ctypes)
    library.rnnoise_destroy(state)
    return effects.as_samples(soxr.resample(frames.ravel() / 32_767, 48_000, RATE))


def _frames(x: Samples, rate: int, size: int) -> Samples:
    resampled = effects.as_samples(soxr.resample(x, RATE, rate))
    return np.pad(resampled, (0, -len(resampled) % size)).reshape(-1, size)
