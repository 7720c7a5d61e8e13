"""The allow-list file, which is read again whenever it or one of its audio files changes."""

import logging
from datetime import date, datetime, time
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from dejavox.audio.decode import decode
from dejavox.errors import DejavoxError, Rejected
from dejavox.features.analysis import analyse
from dejavox.ingest.times import epoch_ms
from dejavox.settings import check_name
from dejavox.stages.campaign.allowed import Entry

log = logging.getLogger("dejavox")

# Hold music runs longer than any query may.
_LONGEST_S = 900


class _EntryAsWritten(Struct, kw_only=True):
    # A name goes in alerts and metric labels, so it is held to plain characters.
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._-]{1,64}\Z")]
    reason: Annotated[str, Meta(min_length=1)]
    expires: Any
    tenant: str | int | None = None
    speaker: str | int = ""
    source: str = ""
    audio: str = ""


class AllowList:
    def __init__(self, path: str | None) -> None:
        self.entries: tuple[Entry, ...] = ()
        self._files = [Path(path)] if path else []
        self._stamps = self._stat()
        if path:
            self._load()

    def refresh(self) -> None:
        """A bad edit leaves the last good list in force, and is logged."""
        if (stamps := self._stat()) != self._stamps:
            self._stamps = stamps
            try:
                self._load()
                log.info("The allow-list now has %d entries.", len(self.entries))
            except DejavoxError as error:
                log.error("The allow-list is unchanged. %s", error)

    def _stat(self) -> list[tuple[int, int, int] | None]:
        found = [file.stat() if file.exists() else None for file in self._files]
        return [stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in found]

    def _load(self) -> None:
        path = self._files[0]
        try:
            tables = msgspec.toml.decode(
                path.read_text("utf-8-sig"), type=dict[str, list[dict[str, Any]]]
            )
            written = [_parse(kind, table) for kind, each in tables.items() for table in each]
            self._files[1:] = [path.parent / entry.audio for entry in written if entry.audio]
            self._stamps[1:] = self._stat()[1:]
            self.entries = tuple(_entry(entry, path.parent) for entry in written)
        except (OSError, ValueError, DejavoxError) as error:
            raise DejavoxError(f"In {path}: {str(error).rstrip('.')}.") from None


def _parse(kind: str, table: dict[str, Any]) -> _EntryAsWritten:
    check_name(kind.lower(), ["allow"], "kind of table")
    table = {name.lower(): value for name, value in table.items()}
    for name in table:
        check_name(name, _EntryAsWritten.__struct_fields__, "field of an entry")
    return msgspec.convert(table, _EntryAsWritten)


def _entry(written: _EntryAsWritten, folder: Path) -> Entry:
    name, speaker, expires = written.name, str(written.speaker), written.expires
    if (bool(speaker), bool(written.source)) != (not written.audio,) * 2:
        raise DejavoxError(f"{name} must have either audio, or both a speaker and a source")
    if isinstance(expires, date) and not isinstance(expires, datetime):
        expires = datetime.combine(expires, time())
    if not isinstance(expires, datetime | str):
        raise DejavoxError(f"{name} must expire on a date, such as 2027-06-30")
    clip = None
    if written.audio:
        try:
            analysis = analyse(decode((folder / written.audio).read_bytes(), _LONGEST_S))
        except Rejected as error:
            raise DejavoxError(f"{written.audio}: {error}") from None
        if analysis is None:
            raise DejavoxError(f"{written.audio} is silence or a tone, which never match anyway")
        clip = analysis.clip
    tenant = None if written.tenant is None else str(written.tenant)
    return Entry(name, epoch_ms(expires), tenant, speaker, written.source, clip)
