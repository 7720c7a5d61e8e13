"""Real speech that no threshold was tuned on, stretched into many distinct queries."""

import functools
import itertools

import numpy as np

from dejavox.audio import RATE, effects
from dejavox.features.analysis import analyse
from dejavox.lab import disguises
from dejavox.lab.corpus import distinct, read_corpus
from dejavox.matching.local_dtw import align
from dejavox.rules import Rules
from tests.support.speech import CORPUS, probes, record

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


def one_passphrase(half, speeds=1):
    """Different people saying the same phrase, each at that many speeds."""
    said = [clip for clip in distinct(read_corpus(CORPUS)) if clip.set == "passphrases"]
    clips = [c.samples()[:LENGTH] for c in said if (c.phrase, c.half) == (said[0].phrase, half)]
    return [effects.speed(x, speed) for speed in _SPEEDS[:speeds] for x in clips]


def speech(count, skip=0, half="report"):
    """Distinct clips of 3 s. With no count, all that there are."""
    variants = itertools.product(_SPEEDS, (1, -1), originals(half))
    assert skip + (count or 0) <= 2 * len(_SPEEDS) * len(originals(half)), "the corpus is too small"
    for speed, direction, x in itertools.islice(variants, skip, count and skip + count):
        changed = effects.speed(x[::direction].copy(), speed)[:LENGTH]
        yield np.pad(changed, (0, LENGTH - len(changed)))


def records(count, seconds=3):
    """As JSON, with five queries for each account."""
    clips, joined = speech(count * seconds // 3), seconds // 3
    for n in range(count):
        x = np.concatenate(list(itertools.islice(clips, joined)))
        yield record(x, f"q{n}", speaker=f"customer-{n % max(count // 5, 1)}", source="192.0.2.1")


def floods(count):
    """Genuine traffic and then campaigns, each as clips with their accounts."""
    x, rng = originals()[0], np.random.default_rng(0)
    snr_db = _heavy_noise_snr(x, rng)
    return {
        "genuine": ((c, f"customer-{n % (count // 5)}") for n, c in enumerate(speech(count))),
        "plain copies": ((c, "victim") for c in probes(x, count)),
        "plain copies at rotating accounts": (
            (c, f"victim-{n}") for n, c in enumerate(probes(x, count))
        ),
        "noisy copies": ((effects.noise(x, snr_db, rng), "victim") for _ in range(count)),
        "copies at changing speed": ((disguises.speed(x, rng, ()), "victim") for _ in range(count)),
    }


def _heavy_noise_snr(x, rng):
    """The least noise at which two copies mostly score under a sure match."""

    def noisy(snr_db):
        return analyse(effects.noise(x, snr_db, rng)).clip.signature

    for snr_db in np.arange(20, -30, -0.25):
        scores = [align(noisy(snr_db), noisy(snr_db)).score for _ in range(12)]
        if np.quantile(scores, 0.75) < Rules().thresholds.match_score:
            return snr_db
    raise AssertionError("no noise brings this clip under a sure match")
