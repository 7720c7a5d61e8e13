"""Puts scored queries to FraudWhistler. Imported only where a speaker model is configured."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from dejavox.audio import Samples
from dejavox.settings import Settings
from dejavox.whistler.checker import Checker, Trial
from dejavox_schemas.internal import Fingerprint, Inspection


class Inspector:
    def __init__(self, settings: Settings, secret: bytes) -> None:
        assert settings.model
        assert settings.calibration
        enrol = Path(settings.enrol) if settings.enrol else None
        self._checker = Checker(
            settings.model, Path(settings.calibration), enrol, secret, token=settings.model_token
        )

    def __call__(self, examined: Sequence[tuple[Fingerprint, Samples | None]]) -> list[Fingerprint]:
        """The same fingerprints, each with an inspection if it came with samples."""
        results = [fingerprint for fingerprint, _ in examined]
        trials = {}
        for n, (fingerprint, samples) in enumerate(examined):
            # Unscorable queries too: an example need not sound like speech to be accepted.
            if samples is not None and fingerprint.postings:
                seen = fingerprint.postings[0].sighting
                # Seeded by the audio alone: sending it again under a new id gets no new draw.
                trials[n] = seen, Trial(samples, seen.speaker, seen.digest.to_bytes(8))
        checks = self._checker.check([trial for _, trial in trials.values()]) if trials else []
        for (n, (seen, _)), check in zip(trials.items(), checks, strict=True):
            inspection = Inspection(
                seen, check.outcome, check.reason, self._checker.false_flag_rate
            )
            results[n] = msgspec.structs.replace(results[n], inspection=inspection)
        return results
