"""Real speech that no threshold was tuned on, stretched into many distinct queries."""

import functools
import itertools

import numpy as np

from dejavox.audio import RATE, effects
from dejavox.lab.corpus import distinct, read_corpus
from tests.support.speech import CORPUS, record

LENGTH = 3 * RATE
# At these speeds, and backwards, a clip's harmonics no longer meet the original's.
_SPEEDS = [1.07**step for step in (0, -1, 1, -2, 2, -3, 3, -4, 4, 5, -5, 6, -6)]


@functools.cache
def originals(half="report"):
    """Three seconds each: pieces of sentences, and passphrases."""
    found = []
    for clip in distinct(read_corpus(CORPUS)):
        if clip.half == half and clip.set != "digits":
            x = clip.samples()
            found += [x[at : at + LENGTH] for at in range(0, len(x) - LENGTH + 1, LENGTH)]
    return [found[n] for n in np.random.default_rng(0).permutation(len(found))]


def speech(count, skip=0):
    """Distinct clips of 3 s."""
    variants = itertools.product(_SPEEDS, (1, -1), originals())
    assert skip + count <= 2 * len(_SPEEDS) * len(originals()), "the corpus is too small"
    for speed, direction, x in itertools.islice(variants, skip, skip + count):
        changed = effects.speed(x[::direction].copy(), speed)[:LENGTH]
        yield np.pad(changed, (0, LENGTH - len(changed)))


def records(count, seconds=3):
    """As JSON, with five queries for each account."""
    clips, joined = speech(count * seconds // 3), seconds // 3
    for n in range(count):
        x = np.concatenate(list(itertools.islice(clips, joined)))
        yield record(x, f"q{n}", speaker=f"customer-{n % max(count // 5, 1)}", source="192.0.2.1")
