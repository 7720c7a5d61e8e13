"""The decision rules of a speaker recogniser: verification, closed-set and open-set."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dejavox.lab.oneshot.trials import GALLERY
from dejavox.oneshot.rules import Scores, Task

FALSE_ACCEPTS = 0.01

# Which of a claim's scores are its rivals'. The impostor is in the gallery only in a closed set.
_RIVALS = {"verification": slice(0), "closed-set": slice(1, GALLERY), "open-set": slice(2, None)}


@dataclass(frozen=True)
class Recogniser:
    task: Task
    threshold: float | None
    """The lowest score that is accepted. None for closed-set identification."""

    def bar(self, scores: Scores) -> Scores:
        """Return the score that each claim must reach. The last axis is `Claim.enrolments`."""
        floor = -np.inf if self.threshold is None else self.threshold
        best: Scores = scores[..., _RIVALS[self.task]].max(axis=-1, initial=floor)
        return best

    def accepts(self, scores: Scores) -> NDArray[np.bool_]:
        return scores[..., 0] >= self.bar(scores)


def recogniser(task: Task, impostor_scores: Scores) -> Recogniser:
    """Build a recogniser that accepts a fraction `FALSE_ACCEPTS` of impostors.

    In an open set, an impostor is tried against every speaker of the gallery.
    """
    if task == "closed-set":
        return Recogniser(task, None)
    tries = GALLERY if task == "open-set" else 1
    return Recogniser(task, float(np.quantile(impostor_scores, (1 - FALSE_ACCEPTS) ** (1 / tries))))
