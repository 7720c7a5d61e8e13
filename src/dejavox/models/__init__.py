"""Speaker models behind one interface. Nothing heavy is imported until a model is loaded."""

import re
from pathlib import Path

from dejavox.errors import DejavoxError, needs_extra
from dejavox.models.interface import Differentiable, Embeddings, SpeakerModel, centroid

__all__ = ["Differentiable", "Embeddings", "SpeakerModel", "centroid", "is_service", "load_model"]

_ECAPA = "speechbrain/spkrec-ecapa-voxceleb"
_FORMS = (
    "resemblyzer, ecapa, ecapa:FOLDER_OR_REPO, FILE.onnx, onnx:SOURCE, wespeaker:SOURCE, "
    "titanet:SOURCE or python:MODULE:FACTORY"
)


def is_service(spec: str) -> bool:
    """Whether `--model` names a scoring service, which gives scores and no embeddings."""
    return re.match(r"https?://", spec, re.IGNORECASE) is not None


def load_model(spec: str) -> SpeakerModel:
    """The model that `--model` names, in this process."""
    if is_service(spec):
        raise DejavoxError(f"This needs a model in its own process, not a service. Use {_FORMS}.")
    kind, _, source = spec.partition(":")
    if spec == "resemblyzer":
        with needs_extra("lab"):
            from dejavox.models.resemblyzer import Resemblyzer

            return Resemblyzer()
    raise DejavoxError(f"{spec!r} is not a model. Use {_FORMS}.")
