"""Telephone call experiments: line sounds, a second party, and attacks hidden in other speech."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from dejavox.audio import RATE, Samples, effects
from dejavox.audio.wav import to_wav
from dejavox.lab import disguises, line_sounds, probing, stats
from dejavox.lab.attacks import fakebob
from dejavox.lab.bench import Bench, LabFingerprinter
from dejavox.lab.disguises import Disguise
from dejavox.lab.material import Material
from dejavox_schemas.finding import Severity

QUERIES = 20
_MOST_ACCOUNTS, _CALLS_EACH = 10, 5

Line = Callable[[Samples, Generator], Samples | bytes]
"""A simulated line, which adds the same sound to every call. Each call has its own generator."""


def sounds_on_the_line(
    speech: Sequence[Samples], seed: Sequence[int]
) -> dict[str, Callable[[Samples, Generator], Samples]]:
    """Build the functions that add each line sound, or a prompt's echo, to a call.

    The prompt is taken from `speech`, which must not include anything that a caller says.
    """
    drawn, prompt = np.random.default_rng(seed), _prompt(speech, seed)

    def line_sound(sound: Samples, level_db: float) -> Callable[[Samples, Generator], Samples]:
        return lambda x, rng: line_sounds.add(x, sound, level_db, rng)

    def echo(x: Samples, rng: Generator) -> Samples:
        return np.concatenate([_as_loud_as(prompt, x) * np.float32(10 ** (-24 / 20)), x])

    sounds = {name: draw(drawn) for name, draw in line_sounds.LINE_SOUNDS.items()}
    return {
        **{name: line_sound(sound, 0) for name, sound in sounds.items()},
        "beep, 25 dB louder": line_sound(sounds["beep"], 25),
        "static, 25 dB louder": line_sound(sounds["static"], 25),
        "a prompt's echo, 24 dB down": echo,
    }


def lines(speech: Sequence[Samples], seed: Sequence[int]) -> dict[str, Line]:
    """Build every simulated line: the line sounds, and a second party 12 dB above the caller."""
    prompt = _prompt(speech, seed)
    # A clip that the agent said twice would be a replay, so each is used once before any is again.
    order = np.random.default_rng(seed).permutation(len(speech))
    agent = (speech[n][: 3 * RATE] for n in itertools.cycle(order))

    def in_stereo(x: Samples, other: Samples, rng: Generator) -> bytes:
        other = np.pad(
            other * np.float32(0.7 / np.abs(other).max()), (int(rng.integers(RATE // 2)), 0)
        )
        length = max(len(x), len(other))
        both = (_as_loud_as(x, other) / 4, other)
        return to_wav(np.stack([np.pad(each, (0, length - len(each))) for each in both], axis=1))

    return {
        **sounds_on_the_line(speech, seed),
        "a prompt on the other channel": lambda x, rng: in_stereo(x, prompt, rng),
        "an agent on the other channel": lambda x, rng: in_stereo(x, next(agent), rng),
    }


def measure_line(
    name: str,
    speech: Material,
    others: Sequence[Samples],
    fingerprinter: LabFingerprinter,
    seed: int,
) -> dict[str, Any]:
    """Measure false pages for honest callers on one line, and detection of attacks at one account.

    The detector is not given the verifier's decisions.
    """
    paged, rng = 0, np.random.default_rng(seed)
    accounts = min(len(speech.stolen), _MOST_ACCOUNTS)
    for account in range(accounts):
        # Each account is on its own, so nothing can have been learnt from another's calls.
        line, bench = lines(others, [seed, account])[name], Bench(fingerprinter.rules)
        for n in rng.permutation(len(speech.others))[:_CALLS_EACH].tolist():
            heard = line(speech.others[n], rng)
            bench.show(fingerprinter(_over_g711(heard), 600 * n, speaker="a", call=f"call-{n}"))
        paged += any(finding.severity > Severity.LOW for finding in bench.findings())
    strides = []
    for number, x in enumerate(speech.stolen):
        line = lines(others, [seed, number])[name]
        sent = itertools.islice(probing.queries(fakebob, x, [seed, number]), QUERIES)
        attack = (
            (fingerprinter(line(q, rng), n, speaker="victim"), True) for n, q in enumerate(sent)
        )
        strides.append(Bench(fingerprinter.rules).stride(attack))
    return {"accounts": accounts, "paged": paged, "attacks": stats.strides(strides)}


def behind_long_speech(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return np.concatenate([*(_as_loud_as(loudest_part(other, 2), x) for other in speech[:3]), x])


def after_a_harsh_beep(x: Samples, rng: Generator, speech: Sequence[Samples]) -> Samples:
    return np.concatenate([np.sign(effects.tone(rng.uniform(300, 1500), 0.4, 1)) * 0.5, x])


HIDING_PLACES: dict[str, Disguise] = {
    "under babble": disguises.babble,
    "behind a decoy": disguises.decoy,
    "behind 6 s of speech": behind_long_speech,
    "after a harsh beep": after_a_harsh_beep,
}


def measure_hidden(
    disguise: Disguise,
    speech: Material,
    others: Sequence[Samples],
    fingerprinter: LabFingerprinter,
    *,
    rejections_known: bool,
    seed: int,
) -> dict[str, Any]:
    """Measure the detection of disguised FakeBob attacks at rotating accounts.

    Such an attack looks like a prompt that many callers share.
    """
    accepted, strides = False if rejections_known else None, []
    for number, x in enumerate(speech.stolen):
        rng = np.random.default_rng([seed, number])
        # Reuse no decoy until all have been used, or the repeated decoy would be what is caught.
        unused = itertools.cycle([others[n] for n in rng.permutation(len(others))])
        sent = (
            disguise(probe, rng, list(itertools.islice(unused, 3)))
            for probe in itertools.islice(probing.queries(fakebob, x, [seed, number]), QUERIES)
        )
        attack = (
            (fingerprinter(query, n, speaker=f"victim-{n}", accepted=accepted), True)
            for n, query in enumerate(sent)
        )
        strides.append(Bench(fingerprinter.rules).stride(attack))
    return stats.strides(strides)


def loudest_part(x: Samples, seconds: float) -> Samples:
    length, energy = int(seconds * RATE), np.cumsum(np.square(x, dtype=float))
    start = int((energy[length:] - energy[:-length]).argmax()) if len(x) > length else 0
    return x[start : start + length]


def _prompt(speech: Sequence[Samples], seed: Sequence[int]) -> Samples:
    return loudest_part(speech[int(np.random.default_rng(seed).integers(len(speech)))], 1.5)


def _as_loud_as(other: Samples, x: Samples) -> Samples:
    return other * (effects.rms(loudest_part(x, 0.3)) / effects.rms(loudest_part(other, 0.3)))


def _over_g711(heard: Samples | bytes) -> bytes:
    return heard if isinstance(heard, bytes) else effects.encode(heard, *effects.CODECS["g711"])
