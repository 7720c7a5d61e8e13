"""Reads a speech corpus from a manifest, Common Voice's TSV, or folders of speakers."""

import csv
import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dejavox.audio import Samples
from dejavox.audio.decode import decode
from dejavox.errors import DejavoxError
from dejavox.ingest.files import AUDIO_SUFFIXES, walk

Half = Literal["tune", "report"]

_MANIFESTS = ("manifest.csv", "validated.tsv")
# This many speakers or phrases are enough to split evenly. Fewer speakers alternate between halves.
_MANY = 8
# With fewer speakers than this, a set is halved by phrase or by recording instead.
_SPEAKERS_TO_HALVE = 4


@dataclass(frozen=True)
class CorpusClip:
    path: Path
    set: str
    speaker: str
    """The speaker's name, or empty if the corpus does not give one."""
    phrase: str
    recording: str
    """The recording's name. Clips that share it are the same recording, submitted again."""
    half: Half
    """The clip's split: thresholds are chosen on one half, and figures reported on the other."""

    def samples(self) -> Samples:
        return decode(self.path.read_bytes())


def read_corpus(path: Path) -> list[CorpusClip]:
    if not path.exists():
        raise DejavoxError(f"{path} does not exist.")
    manifest = next((path / name for name in _MANIFESTS if (path / name).is_file()), path)
    rows = _from_manifest(manifest) if manifest.is_file() else _from_folders(path)
    if not rows:
        raise DejavoxError(f"{path} holds no audio files.")
    clips = []
    for name in dict.fromkeys(row["set"] for row in rows):
        own = [row for row in rows if row["set"] == name]
        clips += [
            CorpusClip(
                Path(row["path"]), name, row["speaker"], row["phrase"], row["recording"], half
            )
            for row, half in zip(own, _halves(own), strict=True)
        ]
    return clips


def distinct(clips: Iterable[CorpusClip]) -> list[CorpusClip]:
    """Return the first clip of each recording, which is what counts as genuine traffic."""
    first: dict[tuple[str, str], CorpusClip] = {}
    for clip in clips:
        first.setdefault((clip.set, clip.recording), clip)
    return list(first.values())


def _halves(rows: list[dict[str, str]]) -> list[Half]:
    phrases = sorted({row["phrase"] for row in rows})
    speakers = sorted({row["speaker"] for row in rows})
    if _SPEAKERS_TO_HALVE <= len(speakers) < _MANY:
        return ["tune" if row["speaker"] in speakers[::2] else "report" for row in rows]
    by_speaker = len(speakers) >= _MANY
    if not by_speaker and len(phrases) >= _MANY:
        early = set(phrases[: len(phrases) // 2])
        return ["tune" if row["phrase"] in early else "report" for row in rows]
    names = [(by_speaker and row["speaker"]) or row["recording"] for row in rows]
    return ["tune" if hashlib.sha256(n.encode()).digest()[0] < 128 else "report" for n in names]


def _from_manifest(manifest: Path) -> list[dict[str, str]]:
    try:
        lines = [
            line for line in manifest.read_text("utf-8-sig").splitlines() if line.strip(",;\t ")
        ]
    except UnicodeDecodeError:
        raise DejavoxError(f"{manifest} is not UTF-8 text. Save it as UTF-8.") from None
    delimiter = max(",;\t", key=lines[0].count if lines else len)
    # Common Voice's sentences hold quotation marks that quote nothing.
    quoting = csv.QUOTE_NONE if lines and lines[0].startswith("client_id\t") else csv.QUOTE_MINIMAL
    table = csv.DictReader(lines, delimiter=delimiter, quoting=quoting)  # type: ignore[call-overload]
    table.fieldnames = [name.strip().lower() for name in table.fieldnames or ()]
    if "path" not in table.fieldnames:
        raise DejavoxError(f"The first line of {manifest} must name its columns, one being 'path'.")
    common_voice = "client_id" in table.fieldnames
    folder = manifest.parent / "clips" if common_voice else manifest.parent
    rows = []
    for written in table:
        row = {name: (written[name] or "").strip() for name in table.fieldnames}
        row["path"] = row["path"].replace("\\", "/")
        file = folder / row["path"]
        if not file.is_file():
            raise DejavoxError(f"{manifest} lists {row['path']!r}, which is not a file.")
        rows.append(
            {
                "path": str(file),
                "set": row.get("set", "").lower() or "speech",
                "speaker": row.get("client_id" if common_voice else "speaker", ""),
                "phrase": row.get("phrase", ""),
                "recording": row.get("recording") or row["path"],
            }
        )
    return rows


def _from_folders(root: Path) -> list[dict[str, str]]:
    files = [
        Path(f).relative_to(root)
        for f in walk(str(root))
        if Path(f).suffix.lower() in AUDIO_SUFFIXES
    ]
    depth = _speaker_depth(files)
    return [
        {
            "path": str(root / file),
            "set": "speech",
            "speaker": file.parts[depth] if depth < len(file.parts) - 1 else "",
            "phrase": "",
            # VCTK has each take from two microphones, and some copies of TIMIT in two formats.
            "recording": str(
                file.parent / file.name.split(".")[0].removesuffix("_mic1").removesuffix("_mic2")
            ),
        }
        for file in files
    ]


def _speaker_depth(files: list[Path]) -> int:
    """Find the level of folders that names the speakers.

    It is the first that is not a single wrapper folder, a train and test split, or a dialect.
    """
    levels = Counter(len(file.parts) - 1 for file in files).most_common(1)
    for depth in range(levels[0][0] - 1 if levels else 0):
        names = {file.parts[depth].lower() for file in files if depth < len(file.parts) - 1}
        if len(names) > 1 and not all(n.startswith(("train", "test", "dev", "dr")) for n in names):
            return depth
    return max(levels[0][0] - 1, 0) if levels else 0
