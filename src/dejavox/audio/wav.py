"""Writes WAV files, for the queries that the demo, the lab and the benchmarks make."""

import io
import wave

import numpy as np
from numpy.typing import ArrayLike

from dejavox.audio import RATE


def to_wav(samples: ArrayLike, rate: int = RATE) -> bytes:
    """Encode samples on a scale of ±1 as a 16-bit PCM WAV file.

    Multichannel audio has shape (samples, channels).
    """
    pcm = np.clip(np.rint(np.asarray(samples) * 32768), -32768, 32767).astype("<i2")
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((pcm.shape[1] if pcm.ndim > 1 else 1, 2, rate, len(pcm), "NONE", ""))
        writer.writeframes(pcm.tobytes())
    return file.getvalue()
