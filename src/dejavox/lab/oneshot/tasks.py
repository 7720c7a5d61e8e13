"""What a speaker recogniser decides, for each of its three tasks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dejavox.lab.oneshot.trials import GALLERY
from dejavox.oneshot.rules import Scores, Task

FALSE_ACCEPTS = 0.01

# Among a claim's scores. The impostor is in a closed set's gallery, and not in an open set's.
_RIVALS = {"verification": slice(0), "closed-set": slice(1, GALLERY), "open-set": slice(2, None)}


@dataclass(frozen=True)
class Recogniser:
    task: Task
    threshold: float | None
    """A closed set has none."""

    def bar(self, scores: Scores) -> Scores:
        """The score that a claim needs. The last axis is that of `Claim.enrolments`."""
        floor = -np.inf if self.threshold is None else self.threshold
        best: Scores = scores[..., _RIVALS[self.task]].max(axis=-1, initial=floor)
        return best

    def accepts(self, scores: Scores) -> NDArray[np.bool_]:
        return scores[..., 0] >= self.bar(scores)


def recogniser(task: Task, impostor_scores: Scores) -> Recogniser:
    """One that accepts `FALSE_ACCEPTS` of impostors, who in an open set try every speaker."""
    if task == "closed-set":
        return Recogniser(task, None)
    tries = GALLERY if task == "open-set" else 1
    return Recogniser(task, float(np.quantile(impostor_scores, (1 - FALSE_ACCEPTS) ** (1 / tries))))
