"""Simulated channels through which a recording can reach the verifier: codecs and a room."""

import shutil
import subprocess
from collections.abc import Callable
from functools import partial

from numpy.random import Generator

from dejavox.audio import Samples, effects
from dejavox.audio.decode import decode_query
from dejavox.audio.wav import to_wav
from dejavox_schemas.public import Query

Channel = Callable[[Samples, Generator], Samples]


def _codec(name: str, x: Samples, rng: Generator) -> Samples:
    return effects.through(x, name)


def _sox(options: tuple[str, ...], x: Samples, rng: Generator) -> Samples:
    """Encode with SoX and decode again.

    The FFmpeg in PyAV decodes GSM and AMR, but cannot encode them.
    """
    command = ["sox", "-R", "-V1", "-t", "wav", "-", "-r", "8000", *options, "-"]
    encoded = subprocess.run(command, input=to_wav(x), capture_output=True, check=True).stdout
    return decode_query(Query(encoded, encoding="gsm"))  # AMR's header outranks the encoding.


def room(x: Samples, rng: Generator) -> Samples:
    """Simulate playback near a telephone: RT60 of 0.3 s, direct sound 6 dB above it, and G.711."""
    heard = effects.noise(effects.room(x, 0.3, rng, direct_db=6), 30, rng)
    return effects.through(heard, "g711")


def available() -> dict[str, Channel]:
    """Return the channels by name. GSM and AMR, at 12.2 kbit/s, need SoX to be installed."""
    with_sox = {
        "GSM": partial(_sox, ("-t", "gsm")),
        "AMR": partial(_sox, ("-C", "7", "-t", "amr-nb")),
    }
    return {
        "G.711": partial(_codec, "g711"),
        **(with_sox if shutil.which("sox") else {}),
        "Opus": partial(_codec, "opus"),
        "a room": room,
    }
