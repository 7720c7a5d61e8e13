"""FraudWhistler's lab: calibration, one-shot attacks, and the detectors to compare with."""

from dejavox.errors import needs_extra

with needs_extra("models"):
    from dejavox.lab.oneshot.evaluation import measure

__all__ = ["measure"]
