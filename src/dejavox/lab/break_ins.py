"""Measures whether an attacker is accepted before anybody is paged, with an in-process verifier."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavox.audio import RATE, Samples, effects
from dejavox.lab import disguises, probing, searches
from dejavox.lab.attacks import Attack, fakebob
from dejavox.lab.bench import Bench, LabFingerprinter
from dejavox.lab.corpus import CorpusClip
from dejavox.lab.disguises import DISGUISES, Disguise
from dejavox.lab.probing import Victim
from dejavox.oneshot.models import SpeakerModel

_UTTERANCE_SAMPLES = int(1.2 * RATE)
# An impostor needs enough speech for a run of failures, with none of it said twice.
_FEWEST_UTTERANCES = 32
# A start scores this far under the threshold: clearly rejected, and yet within a search's reach.
_NEAREST, _FARTHEST = 0.03, 0.08


class Start(NamedTuple):
    victim: Victim
    victims_voice: Samples
    utterances: list[Samples]
    """The impostor's utterances. A search over one recording uses the first."""


class Attacker(NamedTuple):
    name: str
    attack: Callable[[Start, Sequence[Samples]], Attack]
    """A function that builds the attack from a start and from speech to use as decoys."""
    disguise: Disguise = disguises.nothing
    is_refused: bool = False
    """Whether flagged queries are refused before the verifier, which the attacker can tell."""
    least_snr_db: float | None = None
    """The lowest SNR, relative to the attacker's own recording, at which an acceptance counts.

    It is set for a search that begins in the victim's voice.
    """
    is_paired: bool = False
    """Whether each pair of queries shares one random draw of the disguise."""
    claims_an_account: bool = True
    """Whether queries claim an account. In identification none does, and each has a new source."""


ATTACKERS = (
    Attacker("FakeBob", lambda start, decoys: fakebob),
    Attacker(
        "Decisions only",
        lambda start, decoys: searches.along_the_boundary(start.victims_voice),
        least_snr_db=15,
    ),
    Attacker("Few parameters", lambda start, decoys: searches.in_few_parameters),
    *(
        Attacker(
            f"Few parameters, behind {name}",
            lambda start, decoys: searches.in_few_parameters,
            DISGUISES[name],
        )
        for name in ("wavering", "heavy mix", "reordering, 200 ms", "reordering, 50 ms")
    ),
    Attacker(
        "Few parameters, in identification",
        lambda start, decoys: searches.in_few_parameters,
        claims_an_account=False,
    ),
    Attacker(
        "FakeBob, in identification, behind a paired heavy mix",
        lambda start, decoys: fakebob,
        DISGUISES["heavy mix"],
        is_paired=True,
        claims_an_account=False,
    ),
    Attacker(
        "Few parameters, over new speech",
        lambda start, decoys: searches.over_new_speech(start.utterances),
    ),
    Attacker("Keeps trying", lambda start, decoys: searches.keeps_trying(start.utterances)),
    Attacker(
        "FakeBob, seeing verdicts",
        lambda start, decoys: searches.seeing_verdicts(fakebob, decoys),
        is_refused=True,
    ),
    Attacker(
        "Few parameters, seeing verdicts",
        lambda start, decoys: searches.seeing_verdicts(searches.in_few_parameters, decoys),
        is_refused=True,
    ),
)


def starts(
    speech: Sequence[tuple[CorpusClip, Samples]], model: SpeakerModel, count: int, seed: int
) -> list[Start]:
    """Pick `count` starting points, each an impostor's utterance that a victim narrowly rejects.

    Returns fewer, or none, if too few named speakers have 45 s of speech or sound alike.
    """
    said: dict[str, list[Samples]] = defaultdict(list)
    for clip, x in speech:
        if clip.speaker and len(x) >= _UTTERANCE_SAMPLES:
            pieces = x[: len(x) - len(x) % _UTTERANCE_SAMPLES].reshape(-1, _UTTERANCE_SAMPLES)
            said[clip.speaker] += [p for p in pieces if effects.rms(p) > effects.rms(x) / 4]
    speakers = [speaker for speaker, utterances in said.items() if len(utterances) >= 3]
    trials = [
        (s, n) for s in speakers if len(said[s]) >= _FEWEST_UTTERANCES for n in range(len(said[s]))
    ]
    if not trials or len(speakers) < 2:
        return []
    enrolments = model.embed([np.concatenate(said[speaker][:2]) for speaker in speakers])
    scores = model.embed([said[speaker][n] for speaker, n in trials]) @ enrolments.T
    is_impostor = np.array([[speaker != other for other in speakers] for speaker, _ in trials])
    threshold = float(np.quantile(scores[is_impostor], 0.99))
    is_near = is_impostor & (threshold - _FARTHEST < scores) & (scores < threshold - _NEAREST)
    rng, found = np.random.default_rng(seed), []
    for trial, victim in rng.permutation(np.argwhere(is_near))[:count]:
        impostor, first = trials[trial]
        rest = [said[impostor][n] for n in rng.permutation(len(said[impostor])) if n != first]
        target = Victim(model, enrolments[victim], threshold)
        found.append(Start(target, said[speakers[victim]][0], [said[impostor][first], *rest]))
    return found


def measure(
    attacker: Attacker,
    each_start: Sequence[Start],
    decoys: Sequence[Samples],
    fingerprinter: LabFingerprinter,
    *,
    budget: int,
    seed: int,
) -> dict[str, Any]:
    """Run the attacker from each start, and report when it was accepted and when it caused a page.

    Unless queries are refused, the detector only watches, so `accepted` is the control: the success
    rate with no defence.
    """
    runs = []
    for number, start in enumerate(each_start):
        gate = _Gate(attacker, start, Bench(fingerprinter.rules), fingerprinter, budget)
        sent = probing.queries(
            attacker.attack(start, decoys),
            start.utterances[0],
            [seed, number],
            gate,
            disguise=attacker.disguise,
            paired=attacker.is_paired,
            decoys=decoys,
        )
        for _ in sent:
            if gate.is_over:
                break
        runs.append(gate)
    unseen = [run for run in runs if run.accepted_at and not run.paged_at]
    return {
        "attacker": attacker.name,
        "is_refused": attacker.is_refused,
        "attacks": len(runs),
        "accepted": sum(run.accepted_at is not None for run in runs) / len(runs),
        "accepted_unseen": len(unseen) / len(runs),
        "accepted_at": [run.accepted_at for run in runs],
        "flagged_at": [run.flagged_at for run in runs],
        "paged_at": [run.paged_at for run in runs],
    }


@dataclass
class _Gate:
    """A verifier that asks the detector about each query, and then tells it the decision."""

    attacker: Attacker
    start: Start
    bench: Bench
    fingerprinter: LabFingerprinter
    budget: int
    sent: int = 0
    accepted_at: int | None = None
    flagged_at: int | None = None
    paged_at: int | None = None
    """The number of the query that caused the first page, if that was not after the acceptance.

    The accepted query's own verdict is in time, since it comes before the verifier's decision.
    """

    @property
    def threshold(self) -> float:
        return self.start.victim.threshold

    @property
    def is_over(self) -> bool:
        return self.accepted_at is not None or self.sent >= self.budget

    def score(self, clips: Sequence[Samples]) -> NDArray[np.float32]:
        victim, is_refused = self.start.victim, self.attacker.is_refused
        scores = np.full(len(clips), np.nan, np.float32) if is_refused else victim.score(clips)
        for n, x in enumerate(clips):
            if self.is_over:
                break
            self.sent += 1
            asked = None
            if is_refused or not self.paged_at:
                asked = self.fingerprinter(x, self.sent, **self._sender)
                is_flagged = bool(self.bench.show(asked).campaign)
                if is_flagged and not self.flagged_at:
                    self.flagged_at = self.sent
                self._note_a_page()
                if is_refused and not is_flagged:
                    (scores[n],) = victim.score([x])
            is_accepted = bool(scores[n] >= self.threshold)
            if is_accepted and self._is_in_own_voice(x):
                self.accepted_at = self.sent
            elif asked:
                self.bench.decide(asked, accepted=is_accepted)
                self._note_a_page()
        return scores

    @property
    def _sender(self) -> dict[str, str]:
        claims = self.attacker.claims_an_account
        return {"speaker": "victim"} if claims else {"source": f"source-{self.sent}"}

    def _note_a_page(self) -> None:
        if self.bench.has_paged() and not self.paged_at:
            self.paged_at = self.sent

    def _is_in_own_voice(self, x: Samples) -> bool:
        own, least_db = self.start.utterances[0], self.attacker.least_snr_db
        return least_db is None or effects.rms(x - own) <= effects.rms(own) / 10 ** (least_db / 20)
