"""Scores audio against enrolled speakers, wherever the enrolments are kept."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from msgspec import Struct

from dejavox.audio import Samples
from dejavox.audio.decode import decode
from dejavox.errors import DejavoxError, Rejected
from dejavox.ingest.files import AUDIO_SUFFIXES, walk
from dejavox.oneshot import back_end
from dejavox.oneshot.back_end import BackEnd
from dejavox.oneshot.distortions import BOTH, UNDISTORTED, distort, of_the_enrolment
from dejavox.oneshot.models import Embeddings, SpeakerModel, centroid

Embed = Callable[[Sequence[Samples]], Embeddings]
Enrolments = Mapping[str, Embeddings]


class SpeakerScore(Struct, frozen=True):
    speaker: str
    score: float


class Scorer(Protocol):
    identity: str

    def score(
        self, claims: Sequence[tuple[Samples, str]], variants: Sequence[str] = ()
    ) -> list[SpeakerScore | None]:
        """Score each clip against its claimed speaker. A speaker who is not enrolled gives None.

        An empty name asks for the best match. `variants` names the distortion that has been applied
        to each clip, if any.
        """


class Gallery:
    """A model in this process, and its enrolments."""

    def __init__(
        self,
        model: SpeakerModel,
        enrol: Callable[[Embed], Enrolments],
        back_end_for: Callable[[str], BackEnd | None] = lambda name: None,
    ) -> None:
        """Enrol the speakers.

        The back end is looked up by enrolled name, so that the lab can use one that was fitted
        without that speaker.
        """
        self.model, self.identity, self._enrol = model, model.identity, enrol
        self._back_end_for = back_end_for
        self._enrolments = {UNDISTORTED: enrol(model.embed)}
        self._names = list(self.enrolments())
        self._matrix = np.stack(list(self.enrolments().values()))

    def enrolments(self, variant: str = UNDISTORTED) -> Enrolments:
        """Return the enrolments that this variant of a query is scored against.

        They are cached, so only the first call for each variant may be slow.
        """
        variant = of_the_enrolment(variant)

        def embed(clips: Sequence[Samples]) -> Embeddings:
            # Each clip has its own draw, which is the same in every process.
            rngs = (np.random.default_rng(zlib.crc32(x.tobytes())) for x in clips)
            return self.model.embed([distort(x, variant, next(rngs)) for x in clips])

        if variant not in self._enrolments:
            self._enrolments[variant] = self._enrol(embed)
        return self._enrolments[variant]

    def scoring(self, name: str, variant: str) -> tuple[Embeddings, Embeddings, Embeddings] | None:
        """Return the arguments of `back_end.score` after the query, or None for a dot product."""
        fitted = self._back_end_for(name) if variant.startswith(BOTH) else None
        return (self.enrolments(variant)[name], *fitted.under(variant)) if fitted else None

    def score(
        self, claims: Sequence[tuple[Samples, str]], variants: Sequence[str] = ()
    ) -> list[SpeakerScore | None]:
        """Score claims as `Scorer.score` does. An array in several claims is embedded once."""
        clips = {id(x): x for x, name in claims if not name or name in self.enrolments()}
        rows = dict(zip(clips, self.model.embed(list(clips.values())), strict=True))
        matches: list[SpeakerScore | None] = []
        for (x, claimed), variant in zip(
            claims, variants or [UNDISTORTED] * len(claims), strict=True
        ):
            name = claimed or self._names[int(np.argmax(self._matrix @ rows[id(x)]))]
            is_enrolled = name in self.enrolments()
            matches.append(self._match(rows[id(x)], name, variant) if is_enrolled else None)
        return matches

    def _match(self, query: Embeddings, name: str, variant: str) -> SpeakerScore:
        if scoring := self.scoring(name, variant):
            return SpeakerScore(name, float(back_end.score(query, *scoring)))
        return SpeakerScore(name, float(self.enrolments(variant)[name] @ query))


def read_enrolments(folder: Path, embed: Embed) -> dict[str, Embeddings]:
    """Enrol speakers from `folder`, which has a subfolder of audio named for each speaker."""
    if not folder.is_dir():
        raise DejavoxError(f"{folder} is not a folder. Enrolments are a folder for each speaker.")
    files: dict[str, list[Path]] = defaultdict(list)
    for file in map(Path, walk(str(folder))):
        speaker, *below = file.relative_to(folder).parts
        if below and file.suffix.lower() in AUDIO_SUFFIXES:
            files[speaker].append(file)
    if not files:
        raise DejavoxError(f"{folder} has no speakers. Put each one's audio in a folder in it.")
    return {name: centroid(embed([*map(_read, own)])) for name, own in files.items()}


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
    """Split items into consecutive slices whose sizes add up to at most `most`.

    A larger item gets a slice to itself. There is always at least one slice.
    """
    start = total = 0
    for end, size in enumerate(sizes):
        if total and total + size > most:
            yield slice(start, end)
            start, total = end, 0
        total += size
    yield slice(start, None)
