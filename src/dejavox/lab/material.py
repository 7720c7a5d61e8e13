"""Divides each set's clips into those that attacks start from and those used for the rest."""

from dataclasses import dataclass

import numpy as np

from dejavox.audio import RATE, Samples
from dejavox.errors import Rejected
from dejavox.lab.corpus import CorpusClip

QUERY_SAMPLES = 3 * RATE

_MOST_OTHERS = 120
_FEWEST_CLIPS = 6


@dataclass(frozen=True)
class Material:
    name: str
    stolen: list[Samples]
    """One recording for each attack."""
    others: list[Samples]
    """Recordings that no attack starts from: victims' enrolments, decoys and genuine queries."""


def readable(clips: list[CorpusClip], limit: int | None = None) -> list[tuple[CorpusClip, Samples]]:
    found: list[tuple[CorpusClip, Samples]] = []
    for clip in clips:
        if len(found) == limit:
            break
        try:
            found.append((clip, clip.samples()))
        except Rejected:
            continue
    return found


def shuffled(clips: list[CorpusClip], seed: int) -> list[CorpusClip]:
    return [clips[i] for i in np.random.default_rng(seed).permutation(len(clips))]


def material(clips: list[CorpusClip], attacks: int, seed: int) -> list[Material]:
    """Pick the material from each set that is large enough. `clips` must be distinct recordings."""
    sets = []
    for name in dict.fromkeys(clip.set for clip in clips):
        own = readable(shuffled([c for c in clips if c.set == name], seed), attacks + _MOST_OTHERS)
        speech = [samples[:QUERY_SAMPLES] for _, samples in own]
        if len(speech) >= _FEWEST_CLIPS:
            count = min(attacks, len(speech) // 2)
            sets.append(Material(name, speech[:count], speech[count:]))
    return sets
