"""Scores of audio against enrolled speakers, wherever the enrolments are kept."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from msgspec import Struct

from dejavox.audio import Samples
from dejavox.audio.decode import decode
from dejavox.errors import DejavoxError, Rejected
from dejavox.ingest.files import AUDIO_SUFFIXES, walk
from dejavox.oneshot.models import Embeddings, SpeakerModel, centroid


class Match(Struct, frozen=True):
    speaker: str
    score: float


class Scorer(Protocol):
    identity: str

    def score(self, claims: Sequence[tuple[Samples, str]]) -> list[Match | None]:
        """None for a speaker who is not enrolled. An empty name asks for the best match."""


class Gallery:
    """A model in this process, and its enrolments."""

    def __init__(self, model: SpeakerModel, enrolments: Mapping[str, Embeddings]) -> None:
        self.model, self.enrolments, self.identity = model, enrolments, model.identity
        self._names = list(enrolments)
        self._matrix = np.stack(list(enrolments.values()))

    def score(self, claims: Sequence[tuple[Samples, str]]) -> list[Match | None]:
        """An array that is scored against several speakers is embedded once."""
        clips = {id(x): x for x, name in claims if not name or name in self.enrolments}
        rows = dict(zip(clips, self.model.embed(list(clips.values())), strict=True))
        matches: list[Match | None] = []
        for x, claimed in claims:
            name = claimed or self._names[int(np.argmax(self._matrix @ rows[id(x)]))]
            known = name in self.enrolments
            matches.append(
                Match(name, float(self.enrolments[name] @ rows[id(x)])) if known else None
            )
        return matches


def read_enrolments(folder: Path, model: SpeakerModel) -> dict[str, Embeddings]:
    """Each folder in `folder` is named for a speaker, and holds their audio."""
    if not folder.is_dir():
        raise DejavoxError(f"{folder} is not a folder. Enrolments are a folder for each speaker.")
    files: dict[str, list[Path]] = defaultdict(list)
    for file in map(Path, walk(str(folder))):
        speaker, *below = file.relative_to(folder).parts
        if below and file.suffix.lower() in AUDIO_SUFFIXES:
            files[speaker].append(file)
    if not files:
        raise DejavoxError(f"{folder} has no speakers. Put each one's audio in a folder in it.")
    return {name: centroid(model.embed([*map(_read, own)])) for name, own in files.items()}


def _read(file: Path) -> Samples:
    try:
        return decode(file.read_bytes())
    except Rejected as error:
        raise DejavoxError(f"Cannot enrol {file}: {error}.") from None


def require_same(calibrated: str, present: str) -> None:
    if calibrated != present:
        raise DejavoxError(
            f"The calibration is for the model {calibrated[:80]!r}, and this is {present[:80]!r}. "
            f"Run `dejavox calibrate` with this model."
        )


def batches(sizes: Sequence[int], most: int) -> Iterator[slice]:
    """Runs whose sizes add up to `most` or less, or that are one item. There is always one."""
    start = total = 0
    for end, size in enumerate(sizes):
        if total and total + size > most:
            yield slice(start, end)
            start, total = end, 0
        total += size
    yield slice(start, None)
