"""The demo's traffic: genuine queries, with a probing attack mixed in."""

import time
from pathlib import Path

import msgspec
import numpy as np

from dejavox.audio.decode import decode
from dejavox.audio.wav import to_wav
from dejavox.errors import DejavoxError, Rejected
from dejavox.features.analysis import analyse
from dejavox.ingest.files import AUDIO_SUFFIXES, walk
from dejavox_schemas.public import Query

CLIPS = Path(__file__).parent / "clips"

_MOST_CLIPS = 25
_PROBES = 12
_CALLERS_FIRST = 4
# The size of FakeBob's search step. No speaker model is involved: the lab has the real attacks.
_SIGMA = 0.001


def traffic(folder: Path = CLIPS) -> list[Query]:
    """Build the demo's queries from a folder of clips.

    The last clip becomes the attacker's recording, and the rest are genuine callers.
    """
    clips = _speech_in(folder)
    if len(clips) < 2:
        raise DejavoxError(f"The demo needs two or more audio files of speech in {folder}.")
    *callers, (_, stolen) = clips
    genuine = [
        Query(
            audio, name, speaker=_account(folder, name, n), source=f"198.51.100.{n}", accepted=True
        )
        for n, (name, audio) in enumerate(callers, 1)
    ]
    samples, rng = decode(stolen), np.random.default_rng(0)
    probes = [
        Query(
            to_wav(samples + rng.normal(0, _SIGMA, len(samples))),
            f"probe-{n}",
            speaker=f"victim-{n}",
            source=f"203.0.113.{n}",
            accepted=n == _PROBES,
        )
        for n in range(1, _PROBES + 1)
    ]
    queries, waiting = genuine[:_CALLERS_FIRST], genuine[_CALLERS_FIRST:]
    for probe in probes:
        queries += [probe, *waiting[:1]]
        del waiting[:1]
    # With times of their own, the order of rejections and the acceptance survives any partitioning.
    queries += waiting
    start = round(time.time()) - len(queries)
    return [msgspec.structs.replace(query, time=start + n) for n, query in enumerate(queries)]


def _account(folder: Path, name: str, number: int) -> str:
    """Name the account of a genuine clip.

    One customer says all of the built-in passphrases, to show that repeating a phrase is no attack.
    """
    return "customer-1" if folder == CLIPS and "passphrase" in name else f"customer-{number}"


def _speech_in(folder: Path) -> list[tuple[str, bytes]]:
    clips: list[tuple[str, bytes]] = []
    for path in map(Path, walk(str(folder))):
        if path.suffix.lower() in AUDIO_SUFFIXES and len(clips) < _MOST_CLIPS:
            try:
                if analyse(decode(audio := path.read_bytes())):
                    clips.append((str(path.relative_to(folder)), audio))
            except Rejected:
                continue
    return clips
