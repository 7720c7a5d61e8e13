"""Guesses at the setting that would make a record readable. They quote paths, and never audio."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import scipy.signal

from dejavox.audio import RATE
from dejavox.audio.decode import decode_query
from dejavox.errors import Rejected
from dejavox.ingest.fields import NO_AUDIO
from dejavox.ingest.records import Reader, Record, follow, steps_of
from dejavox.ingest.text import as_text
from dejavox.settings import CHOICES, Settings
from dejavox_schemas.public import Query

_SHOWN = 12
# 20 ms of G.711.
_SHORTEST_AUDIO = 160
# In log spectral flatness. A wrong reading of speech is typically 1 to 2 above the right one.
_FLATTER = 0.3


def record_hint(record: Record, reason: str, reader: Reader, settings: Settings) -> str:
    envelope = None if record.is_audio_file else _envelope(record, reader)
    if envelope not in (None, settings.envelope):
        return f'Try envelope = "{envelope}".'
    if "headerless" in reason:
        return "For headerless audio, set encoding and sample_rate."
    if reason != NO_AUDIO:
        return ""
    sizes = {p: len(v) for p, v in _leaves_of(record, reader).items() if isinstance(v, str | bytes)}
    if max(sizes.values(), default=0) < _SHORTEST_AUDIO:
        return "If that is another kind of event, leave it out under [filter]."
    return f'Try audio = "{max(sizes, key=sizes.__getitem__)}" under [fields].'


def path_hint(path: str, record: Record, reader: Reader) -> str:
    paths = list(_leaves_of(record, reader))
    if nearest := difflib.get_close_matches(".".join(steps_of(path)), paths, n=1, cutoff=0.8):
        return f"Did you mean {nearest[0]}?"
    return f"One record has: {', '.join(paths[:_SHOWN])}."


def filter_hint(records: Sequence[Record], reader: Reader, settings: Settings) -> str:
    hints = ["The filter lets nothing through."]
    for path in settings.filter:
        seen = set()
        for record in records:
            with suppress(Rejected):
                if (value := follow(reader.parts(record), steps_of(path))) is not None:
                    seen.add(repr(as_text(value)[:40]))
        if seen:
            hints.append(f"{path} holds {', '.join(sorted(seen)[:_SHOWN])}.")
        else:
            hints.append(f"No record has {path}. {path_hint(path, records[0], reader)}")
    return " ".join(hints)


def better_encoding(query: Query) -> str | None:
    """Speech has a peaked spectrum. Read in the wrong encoding, it gains broadband noise."""
    flatness = {}
    for encoding in (query.encoding, *CHOICES["encoding"]):
        with suppress(Rejected):
            samples = decode_query(msgspec.structs.replace(query, encoding=encoding))
            if len(samples) >= RATE // 10:
                telephone = scipy.signal.welch(samples, nperseg=256)[1][2:56] + 1e-20
                flatness[encoding] = float(np.log(telephone).mean() - np.log(telephone.mean()))
    if query.encoding not in flatness:
        return None
    best = min(flatness, key=flatness.__getitem__)
    return best if flatness[query.encoding] - flatness[best] > _FLATTER else None


def _envelope(record: Record, reader: Reader) -> str | None:
    marks = {"header.ce_specversion", "body.specversion", "ce.specversion"}
    if marks & _leaves_of(record, reader).keys():
        return "cloudevents"
    with suppress(Rejected):
        decode_query(Query(record.value))
        return "raw"
    if record.value.startswith(b"\0"):
        return "avro"
    return "json" if record.value.startswith(b'{"') else None


def _leaves_of(record: Record, reader: Reader) -> dict[str, Any]:
    parts: dict[str, Any] = {"key": record.key, "header": record.headers}
    with suppress(Rejected):
        parts = reader.parts(record)
    return {path: v for name, part in parts.items() for path, v in _leaves(name, part)}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        value = dict(enumerate(value[:2]))
    if isinstance(value, Mapping) and path.count(".") < _SHOWN:
        for name, child in value.items():
            yield from _leaves(f"{path}.{name}", child)
    elif value is not None:
        yield path, value
