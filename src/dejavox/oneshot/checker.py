"""Checks queries for one-shot examples, with a calibrated rule and the user's own model."""

import hashlib
import hmac
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.random import Generator

from dejavox.audio import RATE, Samples
from dejavox.errors import DejavoxError
from dejavox.oneshot.calibration import read_calibration
from dejavox.oneshot.distortions import BOTH, distort
from dejavox.oneshot.models import is_service, load_model
from dejavox.oneshot.rules import Scores
from dejavox.oneshot.scoring import (
    Gallery,
    Scorer,
    SpeakerScore,
    batches,
    read_enrolments,
    require_same,
)
from dejavox.oneshot.stopping import Indices, decide, draw_order

REST_S = 15.0
"""After the model fails, queries go unchecked for this long before it is tried again."""

# The variants of this much audio are in memory at once.
_BATCH_SAMPLES = 60 * RATE

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    samples: Samples = field(repr=False)
    speaker: str
    """The claimed speaker. An empty name asks for identification."""
    seed: bytes
    """The seed of the query's distortions, which is the same if the audio is sent again."""


@dataclass(frozen=True)
class Check:
    outcome: Literal["passed", "flagged", "unknown speaker", "unchecked"]
    reason: str


_NOT_ENROLLED = Check("unknown speaker", "the claimed speaker is not enrolled")
_NO_CLAIM = Check(
    "unknown speaker", "no speaker is claimed, and the calibration is for verification"
)
_NO_SCORE = Check("unchecked", "the model gave no score")


class OneShotChecker:
    def __init__(
        self,
        model: str,
        calibration: Path,
        enrol: Path | None,
        secret: bytes,
        *,
        token: str | None = None,
    ) -> None:
        """Load the calibration and the model, or connect to the scoring service.

        A service that is merely down is not an error: queries go unchecked until it is back.
        """
        self._calibration, self._secret = read_calibration(calibration), secret
        self.false_flag_rate = self._calibration.false_flag_rate
        """An upper bound on the share of genuine queries that are flagged, from held-out trials."""
        self._failure, self._retry_at = _NO_SCORE, 0.0
        # A library that a distortion lacks shows now, and not at the first query.
        for variant in self._calibration.rule.variants:
            distort(np.zeros(RATE, np.float32), variant, np.random.default_rng(0))
        self._scorer: Scorer
        if is_service(model):
            from dejavox.oneshot.service import Service, Unavailable

            if enrol is not None:
                raise DejavoxError("A scoring service keeps its own enrolments. Leave out --enrol.")
            if any(variant.startswith(BOTH) for variant in self._calibration.rule.variants):
                raise DejavoxError(
                    "This calibration distorts enrolments, which a scoring service cannot do. "
                    "Run `dejavox calibrate` with the service."
                )
            self._scorer = Service(model, token, self._calibration.model)
            try:
                self._scorer.score([])
            except Unavailable as error:
                self._rest(error)
        elif enrol is None:
            raise DejavoxError("This model needs --enrol: a folder of audio for each speaker.")
        else:
            loaded = load_model(model)
            require_same(self._calibration.model, loaded.identity)
            self._scorer = gallery = Gallery(
                loaded,
                lambda embed: read_enrolments(enrol, embed),
                lambda name: self._calibration.back_end,
            )
            for variant in self._calibration.rule.variants:
                gallery.enrolments(variant)

    def check(self, trials: Sequence[Trial]) -> list[Check]:
        """Check each trial, and return the outcomes in the same order."""
        sizes = [len(trial.samples) for trial in trials]
        return [c for part in batches(sizes, _BATCH_SAMPLES) for c in self._guarded(trials[part])]

    def _guarded(self, trials: Sequence[Trial]) -> list[Check]:
        """Check one batch, reporting its trials as unchecked if the model fails or is paused."""
        identifies = self._calibration.task != "verification"
        asked = [trial for trial in trials if trial.speaker or identifies]
        checks: Iterator[Check] = iter(())
        if asked and time.monotonic() >= self._retry_at:
            try:
                checks = iter(self._check(asked))
            except Exception as error:  # A user's model may fail in any way.
                self._rest(error)
        return [
            next(checks, self._failure) if t.speaker or identifies else _NO_CLAIM for t in trials
        ]

    def _check(self, trials: list[Trial]) -> list[Check]:
        """Score the trials, and distort only those that the verifier accepts."""
        matches = self._scorer.score([(trial.samples, trial.speaker) for trial in trials])
        settled = [self._settled(match) for match in matches]
        accepted = [(t, m) for t, m, c in zip(trials, matches, settled, strict=True) if m and not c]
        judged = iter(self._under_distortion(accepted) if accepted else ())
        return [check or next(judged) for check in settled]

    def _under_distortion(self, accepted: list[tuple[Trial, SpeakerScore]]) -> list[Check]:
        rule = self._calibration.rule
        rngs = [self._secret_rng(trial) for trial, _ in accepted]

        def fetch(rows: Indices, variants: Indices) -> Scores:
            claims = []
            for row, own in zip(rows, variants, strict=True):
                trial, match = accepted[row]
                for n in own:
                    x = distort(trial.samples, rule.variants[n], rngs[row])
                    claims.append((x, match.speaker))
            matches = self._scorer.score(claims, [rule.variants[n] for n in variants.flat])
            scores = [match.score if match else np.nan for match in matches]
            return np.reshape(scores, variants.shape)

        plain = np.array([match.score for _, match in accepted])
        decisions = decide(rule, plain, np.array([draw_order(rule, rng) for rng in rngs]), fetch)
        return list(map(_to_check, decisions.margins, decisions.scores))

    def _settled(self, match: SpeakerScore | None) -> Check | None:
        """Return the outcome if the undistorted score alone decides it, and otherwise None."""
        threshold = self._calibration.threshold
        if match is None:
            return _NOT_ENROLLED
        if threshold is not None and match.score < threshold:
            return Check("passed", f"the verifier rejects its score of {match.score:.3g}")
        return None

    def _secret_rng(self, trial: Trial) -> Generator:
        """Derive the secret random generator that draws a query's distortions and their order.

        The audio is hashed in too, so reusing a seed does not reuse its distortions.
        """
        query = hashlib.sha256(trial.samples.tobytes()).digest() + trial.seed
        return np.random.default_rng(int.from_bytes(hmac.digest(self._secret, query, "sha256")))

    def _rest(self, error: Exception) -> None:
        """Log a failure of the model, and pause checks for `REST_S`."""
        # Another library's message might quote the audio.
        known = isinstance(error, DejavoxError)
        reason = str(error) if known else f"The model raised {type(error).__name__}."
        _log.warning("%s One-shot checks pause for %g s.", reason, REST_S)
        self._failure, self._retry_at = Check("unchecked", reason), time.monotonic() + REST_S


def _to_check(margin: float, scores: Scores) -> Check:
    if not np.isfinite(margin):
        return _NO_SCORE
    if np.isnan(scores[1:]).all():
        reason = f"its score of {scores[0]:.3g} is barely accepted"
    else:
        reason = f"its score of {scores[0]:.3g} is {np.nanmean(scores[1:]):.3g} under distortion"
    return Check("flagged" if margin < 0 else "passed", reason)
