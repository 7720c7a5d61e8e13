"""Puts a sample of real records through the mapping and the decoder, and says what to fix."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from dejavox.audio import RATE, Samples
from dejavox.audio.decode import decode_query
from dejavox.errors import Rejected
from dejavox.ingest import chunks, hints
from dejavox.ingest.records import Reader, Record
from dejavox.ingest.times import epoch_ms
from dejavox.settings import Settings
from dejavox.stages.fingerprint import Fingerprinter
from dejavox_schemas.public import Query

Level = Literal["ok", "note", "FIX"]
Remark = tuple[Level, str]

_WITHOUT = {
    "speaker": "alerts will name no account, and faint copies at one account may be missed",
    "source": "alerts will not say where queries came from",
    "accepted": "no finding can become critical",
}
_REASONS_SHOWN = 3
_ENCODINGS_TRIED = 10
# The smallest mistake in a time zone is half an hour.
_CLOCK_SLACK_MS = 25 * 60_000
# 0.2 s of 16-bit audio at 8 kHz.
_CHUNK_BYTES = 3_200


@dataclass(frozen=True)
class _Heard:
    record: Record
    query: Query
    samples: Samples
    scored: bool


def diagnose(records: Sequence[Record], settings: Settings) -> Iterator[Remark]:
    reader, fingerprinter = Reader(settings), Fingerprinter(settings.rules, b"doctor")
    queries: list[Query] = []
    heard: list[_Heard] = []
    refused: list[tuple[Record, str]] = []
    for record in records:
        try:
            if reading := reader.read(record):
                query = reading.query
                queries += [] if reading.refusal else [query]
                result, _ = fingerprinter.with_samples(reading, record.position, record.received_ms)
                if result.outcome == "rejected":
                    raise Rejected(result.reason)
                samples = decode_query(query, settings.channel)
                heard.append(_Heard(record, query, samples, result.outcome == "scored"))
        except Rejected as error:
            refused.append((record, str(error)))

    filtered = len(records) - len(heard) - len(refused)
    yield (
        "ok" if heard else "FIX",
        f"Of {len(records)} records, {len(heard)} were read, {filtered} filtered out and "
        f"{len(refused)} rejected.",
    )
    if filtered == len(records):
        yield "FIX", hints.filter_hint(records, reader, settings)
    if refused:
        # A few bad records are the senders' fault, and more than that are the settings'.
        level: Level = "FIX" if 10 * len(refused) > len(heard) else "note"
        for reason, count in Counter(reason for _, reason in refused).most_common(_REASONS_SHOWN):
            record = next(record for record, cause in refused if cause == reason)
            hint = hints.record_hint(record, reason, reader, settings)
            yield level, f"{count} rejected, such as {record.position}: {reason}. {hint}".strip()
    declared = [h.query for h in heard if h.query.encoding][:_ENCODINGS_TRIED]
    better = [hints.better_encoding(query) for query in declared]
    if _most([bool(encoding) for encoding in better]):
        yield (
            "FIX",
            f"The declared encoding, {declared[0].encoding!r}, looks wrong: the audio is far more "
            f"like speech when read as {statistics.mode(filter(None, better))!r}.",
        )
    elif _most([chunks.is_chunk(h.samples) for h in heard]) or (
        not heard and _most([len(query.audio) <= _CHUNK_BYTES for query in queries])
    ):
        yield "FIX", chunks.ADVICE
    elif heard:
        yield from _audio(heard)
        yield from _fields(heard, reader, settings)
        yield from _clock(heard)


def _audio(heard: list[_Heard]) -> Iterator[Remark]:
    if _most([not h.scored for h in heard]):
        yield "FIX", "Most clips hold no speech. Check channel, encoding and sample_rate."
    else:
        seconds = statistics.median(len(h.samples) for h in heard) / RATE
        declared = any(h.query.encoding for h in heard)
        rate = " If that is not their length, sample_rate or channels is wrong." * declared
        speech = sum(h.scored for h in heard)
        yield "ok", f"{speech} clips hold speech. The median clip lasts {seconds:.1f} s.{rate}"


def _fields(heard: list[_Heard], reader: Reader, settings: Settings) -> Iterator[Remark]:
    found = [
        name
        for name in Query.__struct_fields__
        if any(getattr(h.query, name) is not None for h in heard)
    ]
    yield "ok", f"Fields found: {', '.join(found)}."
    for name, path in settings.fields.items():
        if name not in found:
            hint = hints.path_hint(path, heard[0].record, reader)
            yield "FIX", f"No record has a value at {path}, where fields.{name} points. {hint}"
    for name, loss in _WITHOUT.items():
        if name not in found and name not in settings.fields:
            yield "note", f"No record gives {name}, so {loss}. Map it under [fields]."
    if settings.channel is None:
        with suppress(Rejected):
            first, second = (decode_query(heard[0].query, channel) for channel in (1, 2))
            if first.tobytes() != second.tobytes():
                yield "note", "The channels differ. If the verifier hears one, set channel."


def _clock(heard: list[_Heard]) -> Iterator[Remark]:
    """A file's records have no second time to compare with."""
    gaps = [
        epoch_ms(h.query.time) - h.record.received_ms
        for h in heard
        if h.query.time is not None and h.record.position.partition is not None
    ]
    if gaps and abs(gap := statistics.median(gaps)) > _CLOCK_SLACK_MS:
        yield (
            "note",
            f"Queries' times are {abs(gap) / 3_600_000:.1f} h {'after' if gap > 0 else 'before'} "
            f"their Kafka timestamps. A time with no zone is read as UTC.",
        )


def _most(votes: list[bool]) -> bool:
    return 2 * sum(votes) > len(votes)
