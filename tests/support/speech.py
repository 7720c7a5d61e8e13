"""Speech for tests: the real corpus where it is present, and endless made-up voices."""

import base64
import csv
import functools

import numpy as np
import orjson

from dejavox import Query
from dejavox.audio import RATE
from dejavox.audio.decode import decode
from dejavox.audio.wav import to_wav
from tests.support import ROOT, need

CORPUS = ROOT.parent / "shared" / "corpus"
HOUR = 3600
T0 = 1_750_000_000


@functools.cache
def manifest(set_name):
    need(CORPUS.is_dir(), "the speech corpus in ../shared/corpus")
    with (CORPUS / "manifest.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["set"] == set_name]


def real(set_name, count=None):
    """One clip of each recording."""
    rows = {row["recording"]: row for row in manifest(set_name)}
    return [decode((CORPUS / row["path"]).read_bytes()) for row in list(rows.values())[:count]]


def voice(seed, seconds=2.0):
    """Syllables of a buzz with wandering pitch and formants. No two seeds sound alike."""
    rng = np.random.default_rng(seed)
    t = np.arange(int(seconds * RATE)) / RATE

    def wander(low, high, per_second):
        knots = np.arange(0, seconds + 1, 1 / per_second)
        return np.interp(t, knots, rng.uniform(low, high, len(knots))).astype(np.float32)

    pitch = wander(100, 240, 6)
    phase = (2 * np.pi * (np.cumsum(pitch, dtype=float) / RATE % 1)).astype(np.float32)
    formants = wander(300, 900, 7), wander(1000, 3000, 7)
    x = np.zeros(len(t), np.float32)
    for k in range(1, 17):
        x += np.sin(k * phase) * sum(1 / (1 + ((k * pitch - f) / 200) ** 2) for f in formants)
    x *= np.clip(wander(-0.5, 1.5, 8), 0, 1)
    return x * np.float32(0.3 / np.abs(x).max())


def probes(x, count, seed=0, sigma=0.001):
    """Copies with noise, by default of the size that FakeBob adds."""
    rng = np.random.default_rng(seed)
    return [x + rng.normal(0, sigma, len(x)).astype(np.float32) for _ in range(count)]


def query(x, id=None, **fields):
    return Query(x if isinstance(x, bytes) else to_wav(x), id, **fields)


def record(x, id=None, **fields):
    """The JSON that a producer would write."""
    audio = base64.b64encode(x if isinstance(x, bytes) else to_wav(x)).decode()
    return orjson.dumps({"audio": audio, **({"id": id} if id else {}), **fields})
