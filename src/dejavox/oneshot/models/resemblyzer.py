"""Resemblyzer's voice encoder, from the weights in its package, with a front end in PyTorch.

The package itself is never imported: it does not run beside current setuptools or PyTorch. The
result is that of its `normalize_volume` and `embed_utterance`. Silences are not trimmed.
"""

import hashlib
import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path

import librosa.filters
import numpy as np
import torch
from torch.nn.functional import normalize, pad

from dejavox.audio import RATE, Samples
from dejavox.errors import DejavoxError
from dejavox.oneshot.models.interface import Embeddings

_SHA256 = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"
_WINDOW, _HOP, _BANDS, _WIDTH = 400, 160, 40, 256
# The encoder hears partials of 1.6 s, every 0.77 s. The last may be up to a quarter padding.
_PARTIAL, _STEP, _COVERAGE = 160, 77, 0.75
_LEAST_RMS = 10 ** (-30 / 20)
# On a CPU, more partials than this at once fall out of the cache.
_BATCH = {"cpu": 48, "cuda": 4096}


class Resemblyzer:
    identity = f"resemblyzer:{_SHA256[:16]}"

    def __init__(self) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._lstm = torch.nn.LSTM(_BANDS, _WIDTH, 3, batch_first=True)
        self._linear = torch.nn.Linear(_WIDTH, _WIDTH)
        # Left in training mode, which has no dropout here: cuDNN gives gradients in no other.
        network = torch.nn.ModuleDict({"lstm": self._lstm, "linear": self._linear})
        weights = _weights()
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
        network.requires_grad_(False).to(self.device)
        filters = librosa.filters.mel(sr=RATE, n_fft=_WINDOW, n_mels=_BANDS)
        self._filters = torch.from_numpy(filters).T.to(self.device)
        self._window = torch.hann_window(_WINDOW, device=self.device)

    def embed(self, clips: Sequence[Samples]) -> Embeddings:
        """Embed clips. Their partials are all one size, so clips of any length share a batch."""
        rows = np.empty((len(clips), _WIDTH), np.float32)
        waiting: list[torch.Tensor] = []
        with torch.inference_mode():
            for done, x in enumerate(clips, 1):
                batch = torch.tensor(x, dtype=torch.float32, device=self.device)[None]
                waiting.append(self._partials(batch)[0])
                counts = [len(partials) for partials in waiting]
                if sum(counts) >= _BATCH[self.device.type] or done == len(clips):
                    each = self._encode(torch.cat(waiting))
                    means = [own.mean(0) for own in torch.split(each, counts)]
                    rows[done - len(waiting) : done] = normalize(torch.stack(means)).cpu().numpy()
                    waiting.clear()
        return rows

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        partials = self._partials(batch)
        each = self._encode(partials.flatten(0, 1))
        return normalize(each.view(len(batch), -1, _WIDTH).mean(1))

    def _partials(self, batch: torch.Tensor) -> torch.Tensor:
        """Cut (clips, samples) into mel energies of shape (clips, partials, frames, bands)."""
        length = batch.shape[1]
        rms = (batch.square().sum(1, keepdim=True) / max(length, 1) + 1e-20).sqrt()
        batch = batch * (_LEAST_RMS / rms).clamp(min=1)
        count = 1 + max(0, int((length / _HOP - _COVERAGE * _PARTIAL) // _STEP))
        count = min(count, 1 + max(0, length // _HOP + 1 - _PARTIAL + _STEP) // _STEP)
        frames = (count - 1) * _STEP + _PARTIAL
        batch = pad(batch, (_WINDOW // 2, (frames - 1) * _HOP + _WINDOW // 2 - length))
        spectrum = torch.fft.rfft(batch.unfold(1, _WINDOW, _HOP) * self._window)
        mel: torch.Tensor = (spectrum.real.square() + spectrum.imag.square()) @ self._filters
        return mel.unfold(1, _PARTIAL, _STEP).transpose(2, 3)

    def _encode(self, partials: torch.Tensor) -> torch.Tensor:
        _, (hidden, _) = self._lstm(partials)
        return normalize(self._linear(hidden[-1]).relu())


def _weights() -> dict[str, torch.Tensor]:
    package = importlib.util.find_spec("resemblyzer")
    if package is None or package.origin is None:
        raise ModuleNotFoundError(name="resemblyzer")
    file = Path(package.origin).with_name("pretrained.pt")
    data = file.read_bytes()
    # The checkpoint is an old pickle, which can run code, so only these very bytes are loaded.
    if hashlib.sha256(data).hexdigest() != _SHA256:
        raise DejavoxError(f"{file} is not the checkpoint of Resemblyzer 0.1.4. Install it again.")
    checkpoint = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    return dict(checkpoint["model_state"])
