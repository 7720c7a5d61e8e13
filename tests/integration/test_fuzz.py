"""Whatever a record holds, the outcome is a fingerprint or a refusal, and never an exception."""

import base64
import functools
from contextlib import suppress

import msgspec
import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dejavox import Query
from dejavox.audio.decode import decode_query
from dejavox.errors import Rejected
from dejavox.ingest.fields import FIELDS
from dejavox.ingest.records import Reader, Record
from dejavox.ingest.times import epoch_ms
from dejavox.rules import Rules
from dejavox.settings import Settings
from dejavox.stages.fingerprint import Fingerprinter
from dejavox_schemas.internal import Position
from tests.integration.audio_files import AMR, FORMATS, saved
from tests.support.speech import T0, voice

X = voice(0, 0.5)
NOW_MS = T0 * 1000

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.sampled_from(["nan", "inf", "mulaw", "8000", "9" * 40, "0001-01-01T00:00+23:59"])
)
values = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=4)
names = st.sampled_from([*FIELDS, "data", "data_base64", "ce_specversion", "content-type"])


@functools.cache
def files():
    return [(AMR.read_bytes(), {}), *(save(X) for save in FORMATS.values())]


@functools.cache
def fingerprinter():
    return Fingerprinter(Rules(), b"secret")


@settings(max_examples=600)
@given(st.integers(0, len(FORMATS)), st.integers(0, 2**32))
def test_damaged_audio(which, seed):
    (audio, declared), rng = files()[which], np.random.default_rng(seed)
    damaged = np.frombuffer(audio, np.uint8).copy()
    # Headers and indexes are at the two ends.
    places = rng.exponential(rng.choice([40, 400, 4000]), rng.integers(1, 9)).astype(int)
    damaged[places * rng.choice([1, 1, -1]) % len(damaged)] = rng.integers(0, 256, len(places))
    kept = rng.choice([len(damaged), rng.integers(len(damaged))])
    with suppress(Rejected):
        samples = decode_query(Query(damaged[:kept].tobytes(), **declared))
        assert (samples.ndim, samples.dtype) == (1, np.float32)
        assert np.isfinite(samples).all()


@pytest.mark.parametrize("envelope", ["json", "raw", "cloudevents"])
@settings(max_examples=150)
@given(
    body=st.dictionaries(names, values, max_size=3) | st.binary(),
    headers=st.dictionaries(names, st.none() | st.binary(), max_size=2),
)
def test_any_record(envelope, body, headers):
    if isinstance(body, dict):
        body = {"audio": base64.b64encode(saved(X)).decode()} | body
        body = orjson.dumps({"data": body} if envelope == "cloudevents" else body)
    record = Record(body, Position("t", 0, 0), NOW_MS, None, headers)
    with suppress(Rejected):
        reading = Reader(Settings(envelope=envelope)).read(record)
        fingerprint, _ = fingerprinter().with_samples(reading, record.position, NOW_MS)
        assert bool(fingerprint.reason) == (fingerprint.outcome != "scored")
        assert msgspec.msgpack.encode(fingerprint)


@settings(max_examples=400)
@given(
    st.from_regex(r"(\d{1,5}|[-/:.,+ TZ]|May|PM|UTC|Mon|e|inf){1,14}", fullmatch=True)
    | st.datetimes().map(str)
    | st.floats()
)
def test_any_time(time):
    with suppress(Rejected):
        assert epoch_ms(time) >= 0
