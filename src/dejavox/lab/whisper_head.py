"""A second victim, unlike Resemblyzer: log mel features, convolutions and statistics pooling.

The convolutions are the first two layers of Whisper's encoder, whose later layers keep less of the
voice. The head is fitted on the corpus's tuning half. It centres the pooled features, and takes out
the directions in which one speaker's utterances differ most.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import librosa.filters
import numpy as np
import safetensors
import torch
from torch.nn.functional import conv1d, gelu, normalize

from dejavox.audio import RATE, Samples
from dejavox.errors import DejavoxError
from dejavox.lab.corpus import CorpusClip, distinct
from dejavox.lab.material import readable
from dejavox.oneshot.models import weights
from dejavox.oneshot.models.interface import Embeddings, in_batches

_WINDOW, _HOP, _RMS = 400, 160, 0.05
_PARTS = ("weight", "bias")
_PIECE_SAMPLES, _FEWEST_SPEAKERS = int(1.2 * RATE), 10
_NUISANCE_DIRECTIONS = 20


class WhisperHead:
    def __init__(self, source: str, corpus: Sequence[CorpusClip]) -> None:
        self.device = torch.device("cpu")
        file = weights.find(source, "model.safetensors")
        try:
            with safetensors.safe_open(file, "pt") as tensors:
                self._layers = [
                    [tensors.get_tensor(f"model.encoder.{layer}.{part}") for part in _PARTS]
                    for layer in ("conv1", "conv2")
                ]
        except safetensors.SafetensorError:
            raise DejavoxError(f"{file} is not the weights of a Whisper model.") from None
        bands = self._layers[0][0].shape[1]
        self._filters = torch.from_numpy(librosa.filters.mel(sr=RATE, n_fft=_WINDOW, n_mels=bands))
        self._fit(corpus)
        fitted = hashlib.sha256(self._centre.numpy().round(2).tobytes()).hexdigest()[:8]
        self.identity = f"whisper-head:{weights.digest(file)}:{fitted}"

    def embed(self, clips: Sequence[Samples]) -> Embeddings:
        with torch.no_grad():
            return in_batches(clips, lambda x: self.forward(torch.from_numpy(x)).numpy())

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        features = (self._pooled(batch) - self._centre) / self._scale
        return normalize(features - features @ self._nuisance.T @ self._nuisance)

    def _pooled(self, batch: torch.Tensor) -> torch.Tensor:
        batch = batch * _RMS / (batch.square().mean(1, keepdim=True) + 1e-20).sqrt()
        spectrum = batch.stft(_WINDOW, _HOP, window=torch.hann_window(_WINDOW), return_complex=True)
        mel = self._filters @ (spectrum.real.square() + spectrum.imag.square())
        logs = mel.clamp(min=1e-10).log10()
        hidden = (logs.maximum(logs.amax((1, 2), keepdim=True) - 8) + 4) / 4
        for stride, (weight, bias) in enumerate(self._layers, 1):
            hidden = gelu(conv1d(hidden, weight.float(), bias.float(), stride, padding=1))
        return torch.cat([hidden.mean(2), (hidden.var(2) + 1e-12).sqrt()], dim=1)

    @torch.no_grad()
    def _fit(self, corpus: Sequence[CorpusClip]) -> None:
        said = defaultdict(list)
        tuning = [clip for clip in distinct(corpus) if clip.speaker and clip.half == "tune"]
        for clip, x in readable(tuning):
            if len(x) >= 2 * _PIECE_SAMPLES:
                pieces = x[: len(x) - len(x) % _PIECE_SAMPLES].reshape(-1, _PIECE_SAMPLES)
                said[clip.speaker].append(self._pooled(torch.from_numpy(np.array(pieces))))
        if len(said) < _FEWEST_SPEAKERS:
            raise DejavoxError(
                f"whisper-head is fitted on the corpus's tuning half, and needs {_FEWEST_SPEAKERS} "
                f"named speakers there with clips of 2.4 s or more."
            )
        speakers = [torch.cat(own) for own in said.values()]
        self._centre = torch.stack([own.mean(0) for own in speakers]).mean(0)
        within = torch.cat([own - own.mean(0) for own in speakers])
        self._scale = within.std(0) + 1e-6
        directions = torch.linalg.svd(within / self._scale, full_matrices=False).Vh
        self._nuisance = directions[:_NUISANCE_DIRECTIONS]
