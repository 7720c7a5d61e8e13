"""Runs an attack against a model in this process, through a disguise, and keeps its queries."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dejavox.audio import Samples
from dejavox.lab import disguises
from dejavox.lab.attacks import ATTACKS, Attack
from dejavox.lab.disguises import Disguise
from dejavox.oneshot.models import SpeakerModel


class Verifier(Protocol):
    @property
    def threshold(self) -> float: ...

    def score(self, clips: Sequence[Samples]) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class Victim:
    model: SpeakerModel
    enrolment: NDArray[np.float32]
    threshold: float

    def score(self, clips: Sequence[Samples]) -> NDArray[np.float32]:
        return self.model.embed(clips) @ self.enrolment


def queries(
    attack: Attack,
    x: Samples,
    seed: Sequence[int],
    victim: Verifier | None = None,
    *,
    disguise: Disguise = disguises.nothing,
    paired: bool = False,
    decoys: Sequence[Samples] = (),
) -> Iterator[Samples]:
    """Yield the queries that the verifier receives. The attack sees the disguised scores.

    With `paired`, each two queries of a batch share one draw of the disguise. With no victim,
    this ends where the attack first needs a score.
    """
    search = attack(x, victim.threshold if victim else 1.0, np.random.default_rng([*seed, 0]))
    batch = next(search)
    for step in itertools.count(1):
        sent: list[Samples] = []
        for n, query in enumerate(batch):
            rng = np.random.default_rng([*seed, step, n // 2 if paired else n])
            sent.append(
                np.divide(_as_16_bit(disguise(query, rng, decoys)), 32768, dtype=np.float32)
            )
            yield sent[-1]
        if victim is None:
            return
        try:
            batch = search.send(victim.score(sent))
        except StopIteration:
            return


def trace(
    attack: str, x: Samples, seed: Sequence[int], victim: Victim, limit: int, cache: Path
) -> list[Samples]:
    """Return an undisguised attack's first `limit` queries, from the cache if it has run before."""
    recipe = repr((attack, list(seed), limit, victim.model.identity, round(victim.threshold, 4)))
    name = hashlib.sha256(recipe.encode() + x.tobytes() + victim.enrolment.round(3).tobytes())
    path, base = cache / f"{name.hexdigest()[:32]}.npy", _as_16_bit(x)
    if not path.exists():
        sent = itertools.islice(queries(ATTACKS[attack], x, seed, victim), limit)
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.with_suffix(".part").open("wb") as file:
            changes = np.array([_as_16_bit(query) - base for query in sent])
            np.save(file, changes.astype(np.int8) if np.abs(changes).max() < 128 else changes)
        path.with_suffix(".part").replace(path)
    return list((np.load(path) + base) / np.float32(32768))


def threshold_of(model: SpeakerModel, clips: Sequence[Samples]) -> float:
    """Return the score that 1% of impostors reach, given one clip each of different speakers."""
    embeddings = model.embed(clips)
    return float(np.quantile((embeddings @ embeddings.T)[np.triu_indices(len(clips), 1)], 0.99))


def _as_16_bit(x: Samples) -> NDArray[np.int16]:
    return np.clip(np.rint(x * 32768), -32768, 32767).astype(np.int16)
