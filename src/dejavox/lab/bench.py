"""The detector on a bench: the product's own stages, fed by the lab, with a clock of its own."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from dejavox.audio.wav import to_wav
from dejavox.detect.fingerprint import Fingerprinter
from dejavox.detect.rules import Rules
from dejavox.embedded import Embedded
from dejavox_schemas.finding import Activity, Finding
from dejavox_schemas.internal import Fingerprint, KeyKind, Position
from dejavox_schemas.public import Query, Verdict

_START_S = 1_700_000_000


class Press:
    """Turns samples into fingerprints. Any number of benches may then be shown one."""

    def __init__(self, rules: Rules, seed: int) -> None:
        self.rules = rules
        self._fingerprint = Fingerprinter(rules, b"lab %d" % seed)
        self._numbers = itertools.count()

    def __call__(
        self, audio: NDArray[np.floating] | bytes, at_s: float = 0, **fields: Any
    ) -> Fingerprint:
        number, time = next(self._numbers), _START_S + at_s
        data = audio if isinstance(audio, bytes) else to_wav(audio)
        query = Query(data, f"q{number}", time, **fields)
        return self._fingerprint(query, Position("lab", 0, number), round(time * 1000))


@dataclass(frozen=True)
class Variant:
    """A detector to measure: a profile, perhaps with a part left out."""

    name: str
    rules: Rules
    without: KeyKind | None = None


class Bench:
    def __init__(self, rules: Rules, without: KeyKind | None = None) -> None:
        self._alerts: list[Finding] = []
        self._without = without
        self._stages = Embedded(rules, self._alerts.append)
        self._now_ms = 0
        self.is_flagged = self._stages.is_flagged

    def show(self, fingerprint: Fingerprint) -> Verdict:
        postings = [posting for posting in fingerprint.postings if posting.kind != self._without]
        self._now_ms = max([self._now_ms, *(posting.sighting.time_ms for posting in postings)])
        shown = msgspec.structs.replace(fingerprint, postings=postings)
        return self._stages.check(shown, self._now_ms)

    def stride(self, traffic: Iterable[tuple[Fingerprint, bool]]) -> int | None:
        """How many attack queries, marked True, it takes until one is flagged."""
        sent = 0
        for fingerprint, hostile in traffic:
            sent += hostile
            if self.show(fingerprint).campaign and hostile:
                return sent
        return None

    def findings(self) -> list[Finding]:
        """The final state of each, leaving out those that merged into another. Ends the run."""
        self._stages.finish(self._now_ms)
        return [f for f in self._alerts if f.activity is Activity.CLOSE and not f.merged_into]
