"""Checks that sampled queries can be joined to their late results, and advises if they cannot."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from dejavox.cli.remarks import Remark
from dejavox.ingest import hints
from dejavox.ingest.fields import NO_AUDIO, Reading, ResultReading
from dejavox.ingest.files import now_ms
from dejavox.ingest.paths import follow, steps_of
from dejavox.ingest.records import Reader, Record
from dejavox.ingest.text import as_text, exact_text
from dejavox.settings import Results, Settings
from dejavox_schemas.public import Query

SEARCHED = 10_000
"""The most records that one search for results reads."""

Asked = Sequence[tuple[Record, Query]]

# Some verifiers publish a result only when the call ends.
_LATEST_RESULT_MS = 15 * 60_000
_RESULT_NAMES = {"accepted", "decision", "verdict", "match", "score", "result", "outcome"}
_DEEPEST = 12
_WORDS_SHOWN = 5


@dataclass
class _Search:
    joined: dict[str, tuple[Record, ResultReading]] = field(default_factory=dict)
    example: Record | None = None
    """Any record that was read as a result."""
    any_has_id: bool = False
    other_tenant: Record | None = None
    mention: tuple[Record, str, bool] | None = None
    """A record that names a query but was not joined, the id's path, and whether it is a result."""
    records: int = 0


def join(
    asked: Asked, candidates: Iterable[Record], reader: Reader, settings: Settings
) -> Iterator[Remark]:
    results = settings.results or Results()
    waiting = [(record, query) for record, query in asked if query.accepted is None]
    if not waiting:
        yield "note", "Every sampled query has its decision already, so none needs a result."
        return
    tenants = {query.id: query.tenant or "" for _, query in waiting if query.id}
    if not tenants:
        yield "FIX", "No query has an id, so no result can name one. Map id under [fields]."
        return
    most = len(asked) + 3 * SEARCHED
    search = _search(tenants, islice(candidates, most), reader)
    found = sum(query.id in search.joined for _, query in waiting)
    summary = f"{found} of {len(waiting)} sampled queries found their results."
    if found == len(waiting):
        yield "ok", summary
    elif found:
        yield "note", f"{summary} The others may have none, or none yet."
    elif advice := _why_none(search, reader, results):
        yield "FIX", f"{summary} {advice}"
    else:
        is_recent = any(
            record.position.partition is not None
            and now_ms() - record.received_ms < _LATEST_RESULT_MS
            for record, _ in waiting
        )
        seen = "The results name other ids." if search.example else "No record is a result."
        if is_recent or search.records >= SEARCHED:
            yield "note", f"{summary} {seen} Theirs may come later."
        else:
            yield "FIX", f"{summary} {seen} Check [results], and that the sample holds both."
    yield from _decisions(list(search.joined.values()), reader, results)
    ids = Counter(query.id for _, query in waiting if query.id)
    if (repeats := ids.total() - len(ids)) > 0:
        yield "note", f"{repeats} queries repeat an id. All that share an id get its first result."


def only_results(records: Sequence[Record], reader: Reader, settings: Settings) -> Remark:
    """Advise on a sample in which every record was read as a result.

    A query that has a score, and whose audio is not found, looks like a result.
    """
    summary = f"All {len(records)} records were read as results, and none as a query."
    hint = hints.record_hint(records[0], NO_AUDIO, reader, settings)
    if hint.startswith("Try audio"):
        return "FIX", f"{summary} {hint}"
    return "note", f"{summary} So the mapping of queries is unchecked."


def unread_results(asked: Asked, others: Iterable[Record], reader: Reader) -> Iterator[Remark]:
    """Point out a record that looks like a result, when the settings have no [results].

    `others` are the records that are not queries.
    """
    ids = {query.id for _, query in asked if query.id and query.accepted is None}
    for record in others if ids else ():
        leaves = _leaves_of(record, reader)
        names = {name.lower() for path in leaves for name in path.split(".")}
        if names & _RESULT_NAMES and (path := _path_of_an_id(leaves, ids)):
            yield (
                "note",
                f"{record.position} looks like the verifier's result for a query. To read such "
                f'records, add [results], with id = "{path}" under [results.fields].',
            )
            return


def _search(tenants: Mapping[str, str], candidates: Iterable[Record], reader: Reader) -> _Search:
    """Search the candidates for each query's result, and stop once all are found.

    As in the detector, a query's first result wins.
    """
    search = _Search()
    for record in candidates:
        search.records += 1
        event = reader.peek(record)
        if isinstance(event, Reading) and event.refusal != NO_AUDIO:
            continue
        if isinstance(event, ResultReading):
            search.example = search.example or record
            search.any_has_id |= event.id is not None
            has_an_answer = event.accepted is not None or event.score is not None
            if event.id is not None and event.id in tenants and has_an_answer:
                if event.tenant in (None, tenants[event.id]):
                    search.joined.setdefault(event.id, (record, event))
                else:
                    search.other_tenant = record
                if len(search.joined) == len(tenants):
                    break
                continue
        is_result = isinstance(event, ResultReading)
        # A result that names a query says more about the fault than another kind of event does.
        is_better = search.mention is None or (is_result and not search.mention[2])
        if is_better and (path := _path_of_an_id(_leaves_of(record, reader), tenants)):
            search.mention = record, path, is_result
    return search


def _why_none(search: _Search, reader: Reader, results: Results) -> str:
    """Explain why no query found its result, or return "" if the records show no cause."""
    id_path = results.fields.get("id", "id")
    if search.other_tenant:
        return f"{search.other_tenant.position} names a query, but gives another tenant."
    if search.mention and (search.mention[2] or not search.example):
        record, path, _ = search.mention
        parts = reader.parts(record)
        for condition, wanted in results.filter.items():
            held = as_text(follow(parts, steps_of(condition)))
            if held not in map(as_text, wanted if isinstance(wanted, list) else [wanted]):
                return (
                    f"{record.position} names a query, but [results.filter] leaves it out: its "
                    f"{condition} is {held[:40]!r}."
                )
        if as_text(follow(parts, steps_of(id_path))) != as_text(follow(parts, steps_of(path))):
            return f'Try id = "{path}" under [results.fields].'
        advice = _decision_advice([record], reader, results)
        return f"{record.position} names a query, but gives no decision or score. {advice}"
    if search.example and not search.any_has_id:
        hint = hints.path_hint(id_path, search.example, reader)
        return f"No result has an id at {id_path}, where results.fields.id points. {hint}"
    return ""


def _decisions(
    joined: list[tuple[Record, ResultReading]], reader: Reader, results: Results
) -> Iterator[Remark]:
    if undecided := [record for record, result in joined if result.accepted is None]:
        yield (
            "FIX" if len(undecided) == len(joined) else "note",
            f"{len(undecided)} of {len(joined)} results give no decision, such as "
            f"{undecided[0].position}. {_decision_advice(undecided, reader, results)}".strip(),
        )
    if joined and "score" in results.fields and all(r.score is None for _, r in joined):
        path = results.fields["score"]
        hint = hints.path_hint(path, joined[0][0], reader)
        yield "FIX", f"No result has a number at {path}, where results.fields.score points. {hint}"


def _decision_advice(records: Sequence[Record], reader: Reader, results: Results) -> str:
    path = results.fields.get("accepted", "accepted")
    values = [follow(reader.parts(record), steps_of(path)) for record in records]
    if words := sorted({(exact_text(v) or "")[:40] for v in values if v is not None} - {""}):
        shown = ", ".join(map(repr, words[:_WORDS_SHOWN]))
        return f"If {shown} stands for a decision, add it under [decisions]."
    return f"Map accepted under [results.fields]. {hints.path_hint(path, records[0], reader)}"


def _path_of_an_id(leaves: Mapping[str, Any], ids: Collection[str]) -> str | None:
    return next((path for path, value in leaves.items() if exact_text(value) in ids), None)


def _leaves_of(record: Record, reader: Reader) -> dict[str, Any]:
    return dict(_leaves(reader.parts(record), ()))


def _leaves(value: Any, steps: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and len(steps) < _DEEPEST:
        for name, child in value.items():
            yield from _leaves(child, (*steps, str(name)))
    elif value is not None:
        yield ".".join(steps), value
