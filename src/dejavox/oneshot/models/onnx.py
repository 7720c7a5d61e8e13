"""Any ONNX embedding model that takes a waveform, or WeSpeaker's or TitaNet's features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from dejavox.audio import Samples
from dejavox.audio.effects import tone
from dejavox.errors import DejavoxError
from dejavox.oneshot.models import features, weights
from dejavox.oneshot.models.interface import Embeddings, in_batches
from dejavox.oneshot.threads import thread_limit

_LENGTHS = {"tensor(int64)": np.int64, "tensor(int32)": np.int32}
_USUAL_BANDS = 80


class Onnx:
    def __init__(self, source: str, kind: str) -> None:
        """Load the model, and check that it produces embeddings.

        `kind` is `wespeaker` or `titanet`, or `onnx` to infer it from the shape of the input.
        """
        file = weights.find(source, "*.onnx")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # ONNX Runtime ignores OMP_NUM_THREADS, and takes 0 to mean every core.
        options.intra_op_num_threads = thread_limit() or 0
        # Idle threads would otherwise spin on the cores that detection needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
            self._audio, *self._lengths = self._session.get_inputs()
            self._kind = _kind_of(self._audio.shape) if kind == "onnx" else kind
            # TitaNet also gives the logits of its training speakers.
            outputs = [output.name for output in self._session.get_outputs()]
            self._output = next((name for name in outputs if "emb" in name.lower()), outputs[-1])
            if len({self.embed([tone(200, seconds, 0.1)]).shape for seconds in (1, 2)}) > 1:
                raise ValueError("its output grows with the clip")
        except Exception as error:  # ONNX Runtime's errors have no other base class.
            raise DejavoxError(f"{file} does not run as an embedding model: {error}") from None
        # Large models keep their weights in a second file.
        beside = (file.with_name(file.name + suffix) for suffix in (".data", "_data"))
        self.identity = f"{self._kind}:{weights.digest(file, *filter(Path.exists, beside))}"

    def embed(self, clips: Sequence[Samples]) -> Embeddings:
        if self._audio.shape[0] == 1:
            return in_batches(clips, self._run, most=1)
        return in_batches(clips, self._run)

    def _run(self, batch: Samples) -> NDArray[np.float32]:
        time_axis = 1 if self._kind == "wespeaker" else -1
        if self._kind == "waveform":
            audio = batch[:, None] if len(self._audio.shape) == 3 else batch
        else:
            extract = features.wespeaker if self._kind == "wespeaker" else features.titanet
            declared = self._audio.shape[2 if self._kind == "wespeaker" else 1]
            bands = declared if isinstance(declared, int) else _USUAL_BANDS
            audio = np.stack([extract(x, bands) for x in batch])
        feed: dict[str, NDArray[Any]] = {self._audio.name: audio}
        for length in self._lengths:  # Absolute, or in SpeechBrain relative to the longest.
            if length.type in _LENGTHS:
                feed[length.name] = np.full(
                    len(batch), audio.shape[time_axis], _LENGTHS[length.type]
                )
            else:
                feed[length.name] = np.ones(len(batch), np.float32)
        return np.reshape(self._session.run([self._output], feed)[0], (len(batch), -1))


def _kind_of(shape: list[int | str | None]) -> str:
    if len(shape) == 2 or shape[1] == 1:
        return "waveform"
    if isinstance(shape[1], int) == isinstance(shape[2], int):
        raise ValueError("its input does not show its features; put wespeaker: or titanet: first")
    return "titanet" if isinstance(shape[1], int) else "wespeaker"
