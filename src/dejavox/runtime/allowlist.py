"""The allow-list file, which is read again whenever it or one of its audio files changes."""

import io
import logging
import re
import stat
import tomllib
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from dejavox import limits
from dejavox.audio.decode import decode
from dejavox.errors import DejavoxError, Rejected
from dejavox.features.analysis import analyse
from dejavox.ingest.text import bounded, exact_text
from dejavox.ingest.times import epoch_ms
from dejavox.settings import check_name
from dejavox.stages.campaign.sounds import AllowEntry, Sound
from dejavox.thresholds import DEFAULT, Thresholds

log = logging.getLogger("dejavox")

# Hold music runs longer than any query may.
_LONGEST_S = 900
# The most samples that can be decoded, as 64-bit floats.
_LARGEST_BYTES = 8 * limits.MAX_SAMPLES
# A name goes in alerts and metric labels, so it is held to plain characters.
_NAME = re.compile(r"[A-Za-z0-9._-]{1,64}")
_FIELDS = ("name", "reason", "expires", "tenant", "speaker", "source", "audio")

_Table = dict[str, Any]


class AllowList:
    def __init__(self, path: str | None, thresholds: Thresholds = DEFAULT) -> None:
        self._thresholds = thresholds
        self.entries: tuple[AllowEntry, ...] = ()
        self._files = [Path(path)] if path else []
        self._stamps = self._stat()
        if path:
            self._load()

    def refresh(self) -> None:
        """Read the list again if it has changed. A bad edit is logged, and changes nothing."""
        if (stamps := self._stat()) != self._stamps:
            self._stamps = stamps
            try:
                self._load()
                log.info("The allow-list now has %d entries.", len(self.entries))
            except DejavoxError as error:
                log.error("The allow-list is unchanged. %s", error)

    def _stat(self) -> list[tuple[int, ...] | None]:
        return [_stamp(file) for file in self._files]

    def _load(self) -> None:
        path = self._files[0]
        try:
            tables = _tables(path)
            # Audio that cannot be read is watched too, so that mending it is noticed.
            audio = (table.get("audio") for table in tables)
            self._files[1:] = [path.parent / name for name in audio if isinstance(name, str)]
            self._stamps[1:] = self._stat()[1:]
            self.entries = tuple(
                _entry(table, number, path.parent, self._thresholds)
                for number, table in enumerate(tables, 1)
            )
        except DejavoxError as error:
            raise DejavoxError(f"In {path}: {_as_sentence(error)}") from None


def _as_sentence(error: Exception) -> str:
    return str(error) if str(error).endswith((".", "?")) else f"{error}."


def _stamp(file: Path) -> tuple[int, ...] | None:
    """Return a value that changes with the file or its permissions, or None if it is missing."""
    try:
        found = file.stat()
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _read(file: Path, what: str) -> bytes:
    try:
        found = file.stat()
        # Reading a pipe or a device might never end.
        if not stat.S_ISREG(found.st_mode):
            raise DejavoxError(f"{what} must be an ordinary file, and not a folder or a device")
        if found.st_size > _LARGEST_BYTES:
            raise DejavoxError(f"{what} is larger than the limit of {_LARGEST_BYTES // 2**20} MiB")
        return file.read_bytes()
    except OSError as error:
        raise DejavoxError(f"{what} cannot be read ({error.strerror})") from None
    except ValueError:
        raise DejavoxError(f"{what} has a character that no path may hold") from None


def _tables(path: Path) -> list[_Table]:
    """Read the entries as they are written, with their fields' names in lower case."""
    try:
        # The text layer accepts any kind of line ending.
        text = io.TextIOWrapper(io.BytesIO(_read(path, "the allow-list")), "utf-8-sig")
        document = tomllib.loads(text.read())
    except UnicodeDecodeError:
        raise DejavoxError("the allow-list is not UTF-8 text. Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise DejavoxError(f"the allow-list is not valid TOML: {error}") from None
    tables: list[_Table] = []
    for kind, each in document.items():
        if not isinstance(each, list) or not all(isinstance(table, dict) for table in each):
            raise DejavoxError(f"{kind!r} is not a list of entries. Begin each with [[allow]]")
        check_name(kind.lower(), ["allow"], "kind of table")
        tables += [{name.lower(): value for name, value in table.items()} for table in each]
    return tables


def _entry(table: _Table, number: int, folder: Path, thresholds: Thresholds) -> AllowEntry:
    name = table.get("name")
    try:
        for field in table:
            check_name(field, _FIELDS, "field of an entry")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise DejavoxError("name must be 1 to 64 letters, digits, dots, underscores or hyphens")
        if not isinstance(table.get("reason"), str) or not table["reason"]:
            raise DejavoxError("reason must be given, as text that says why this is harmless")
        speaker, source, audio = (_text(table, field) for field in ("speaker", "source", "audio"))
        if (bool(speaker), bool(source)) != (not audio,) * 2:
            raise DejavoxError("it must have either audio, or both a speaker and a source")
        tenant = _text(table, "tenant") if "tenant" in table else None
        expires_ms = _expiry_ms(table.get("expires"))
        sound = _sound(folder, table["audio"], name, thresholds) if audio else None
        return AllowEntry(name, expires_ms, tenant, speaker, source, sound)
    except DejavoxError as error:
        named = f" ({name!r})" if isinstance(name, str) else ""
        raise DejavoxError(f"entry {number}{named}: {error}") from None


def _text(table: _Table, field: str) -> str:
    """Read a field as a query's would be read, so that the two compare equal."""
    value = table.get(field, "")
    # TOML would drop the plus of a phone number that is not in quotes.
    may_be_number = field in ("speaker", "tenant")
    if not isinstance(value, str) and not (may_be_number and type(value) is int):
        raise DejavoxError(f"{field} must be one value, in quotes")
    return bounded(exact_text(value) or "", limits.MAX_FIELD_CHARS)


def _expiry_ms(expires: object) -> int:
    if isinstance(expires, date) and not isinstance(expires, datetime):
        expires = datetime.combine(expires, time())
    if not isinstance(expires, datetime | str):
        raise DejavoxError("expires must be a date, such as 2027-06-30")
    try:
        return epoch_ms(expires)
    except (ValueError, OverflowError) as error:
        raise DejavoxError(f"expires must be a date, such as 2027-06-30 ({error})") from None


def _sound(folder: Path, name: str, entry: str, thresholds: Thresholds) -> Sound:
    what = f"audio {name!r}"
    try:
        analysis = analyse(decode(_read(folder / name, what), _LONGEST_S), thresholds)
    except Rejected as error:
        raise DejavoxError(f"{what} cannot be used: {error}") from None
    if analysis is None:
        raise DejavoxError(f"{what} is silence or a tone, which never match anyway")
    return Sound(0, analysis.clip.signature, sketch=analysis.clip.sketch, entry=entry)
