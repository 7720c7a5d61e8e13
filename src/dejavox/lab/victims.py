"""The models that the lab attacks: any that `--model` loads, and one that it fits by itself."""

from collections.abc import Sequence

from dejavox.errors import needs_extra
from dejavox.lab.corpus import CorpusClip
from dejavox.oneshot.models import SpeakerModel, load_model

FITTED = "whisper-head"


def load_victim(spec: str, corpus: Sequence[CorpusClip]) -> SpeakerModel:
    """Load the model to attack, fitting it on the corpus if it is `whisper-head`.

    `whisper-head:FOLDER` reads Whisper's weights from that folder, and not from the hub.
    """
    kind, _, source = spec.partition(":")
    if kind != FITTED:
        return load_model(spec)
    with needs_extra("lab"):
        from dejavox.lab.whisper_head import WhisperHead

        return WhisperHead(source or "openai/whisper-tiny", corpus)
