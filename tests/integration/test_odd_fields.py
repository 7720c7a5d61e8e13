"""Only audio can cost a query its check, and a query that is refused keeps its account."""

import io
import json

import orjson
import pytest

from dejavox import Detector, Query, limits
from dejavox.ingest.files import lines_of
from dejavox.ingest.records import Reader
from dejavox.settings import Settings
from tests.integration.audio_files import saved
from tests.integration.readings import AUDIO, TEXT, reading
from tests.support.speech import probes, voice

ACCOUNT = {"tenant": "north", "speaker": "ann"}


def with_field(name, written):
    return b'{"audio": "%s", "%s": %s}' % (TEXT.encode(), name.encode(), written)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        *(("score", v) for v in (b"NaN", b"-Infinity", b"1e999", b'"0,41"', b"[0.4]", b"true")),
        *(("accepted", v) for v in (b'"NOT_ENOUGH_SPEECH"', b"2", b'{"match": true}')),
        *(("time", v) for v in (b"[2026,5,14,10,0,0,5000]", b"-1", b'{"seconds": 1}', b"NaN")),
        ("source", b'{"connector": "postgresql"}'),
        ("speaker", b'{"id": 1}'),
        ("call", b"[" * 2_000 + b'"]"' + b"]" * 2_000),
        ("id", b"true"),
        ("sample_rate", b'"8 kHz"'),
        ("channels", b"1.5"),
        ("encoding", b"[]"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreadable_field_is_dropped_and_named(name, written):
    assert reading(with_field(name, written)) == (Query(AUDIO), (name,), None)


@pytest.mark.parametrize("written", [b'"%s"' % (b"Mozilla/5.0 " * 50), b'"Zo\xeb"', b'"\\ud83d"'])
@pytest.mark.parametrize("name", ["tenant", "speaker", "source", "call"])
def test_text_that_is_too_long_or_not_unicode_is_cut_and_named(name, written):
    query, dropped, refusal = reading(with_field(name, written))
    assert (query.audio, dropped, refusal) == (AUDIO, (name,), None)
    assert 0 < len(getattr(query, name).encode()) <= limits.MAX_FIELD_CHARS


def test_a_field_that_dejavox_does_not_read_may_hold_anything():
    assert reading(with_field("agent", b'["\xff\x01", NaN, %s]' % (b"9" * 5_000))) == (
        Query(AUDIO),
        (),
        None,
    )


def test_a_long_number_keeps_every_digit():
    digits = "1234567890123456789012"
    assert reading(with_field("speaker", digits.encode())).query.speaker == digits


def test_the_settings_stand_in_for_a_dropped_sample_rate():
    assert reading(with_field("sample_rate", b'"fast"'), sample_rate=8000).query.sample_rate == 8000


@pytest.mark.parametrize(
    ("word", "accepted"),
    [("GREEN", True), (" red ", False), ("2", False), ("pass", False), ("NO_MATCH", False)],
)
def test_the_settings_add_words_for_decisions(word, accepted):
    decisions = {"Green": True, "RED": False, "2": False, "pass": False}
    assert (
        reading({"audio": TEXT, "accepted": word}, decisions=decisions).query.accepted is accepted
    )


def test_no_two_tenants_share_a_history_however_they_are_written():
    long = "t" * 300
    tenants = [None, "1", {"id": 1}, {"id": 2}, [1], True, float("nan"), float("inf"), "\ud800"]
    tenants += ["\ud801", "\\ud800", long + "a", long + "b", long[:256], 10**30, 10**30 + 1]

    def kept(tenant):
        return reading(json.dumps({"audio": TEXT, "tenant": tenant}).encode()).query.tenant

    # A sender may also write the very text that stands in for another's tenant.
    tenants += [kept(long + "a"), kept({"id": 1})]
    assert len({kept(tenant) for tenant in tenants}) == len(tenants)
    assert kept({"a": 1, "b": 2}) == kept({"b": 2, "a": 1})


def test_an_unreadable_tenant_is_detected_on_its_own():
    copies = [saved(x) for x in probes(voice(2), 9)]
    tenants = [{"id": 1}, None, "t" * 300 + "a"] * 2 + [{"id": 2}, "t" * 300 + "b", {"id": 1}]
    with Detector() as detector:
        verdicts = [
            detector.check(Query(audio, speaker="s" * 300, tenant=tenant)).verdict
            for audio, tenant in zip(copies, tenants, strict=True)
        ]
    assert verdicts == ["clear"] * 8 + ["suspect"]


@pytest.mark.parametrize(
    ("value", "key", "path"),
    [
        ({"audio": TEXT, "org": "north"}, None, "org.id"),
        ({"audio": TEXT}, b"not JSON", "key.bank"),
        (b'{"org": {"id": "north"}, "audio": "AA', None, "org.id"),
        (b'{"tenant": "north", "audio": "AA', None, None),
    ],
)
def test_a_tenant_that_cannot_be_reached_is_not_taken_for_none(value, key, path):
    found = reading(value, key, fields={"tenant": path} if path else {})
    assert found.query.tenant.startswith("unreadable")
    assert found.dropped == ("tenant",)


@pytest.mark.parametrize(
    "value",
    [
        ACCOUNT,
        ACCOUNT | {"audio": "not*base64"},
        orjson.dumps(orjson.dumps(ACCOUNT | {"audio": TEXT}).decode()),
    ],
    ids=["no audio", "bad base64", "encoded twice"],
)
def test_a_refused_record_keeps_its_account(value):
    query, _, refusal = reading(value)
    assert refusal
    assert (query.tenant, query.speaker) == ("north", "ann")


def test_a_record_that_is_not_json_keeps_the_account_in_its_key_and_headers():
    fields = {"speaker": "key", "tenant": "header.bank"}
    query, _, refusal = reading(b"{oops", b"ann", {"bank": b"north"}, fields=fields)
    assert "not valid JSON" in refusal
    assert (query.tenant, query.speaker) == ("north", "ann")


@pytest.mark.parametrize("digits", [b"AAAA", b"A\\/A", b"\\u002BAAA"])
def test_a_record_over_the_size_limit_keeps_its_account(digits):
    audio = digits * ((limits.MAX_RECORD_BYTES + 2**21) // len(digits))
    value = b'{"tenant": "north", "audio": "%s", "speaker": "ann"}' % audio
    line, after = lines_of(io.BytesIO(value + b"\n{}"), "queries.jsonl")
    headers = {name: text.encode() for name, text in ACCOUNT.items()}
    for query, _, refusal in (
        reading(value),
        Reader(Settings()).read(line),
        reading(audio, headers=headers, envelope="raw"),
    ):
        assert "larger than the limit of 24 MiB" in refusal
        assert (query.tenant, query.speaker) == ("north", "ann")
    assert after.value == b"{}"
