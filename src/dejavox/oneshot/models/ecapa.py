"""SpeechBrain's ECAPA-TDNN, with the front end of its VoxCeleb recipe.

Only the tensors in `embedding_model.ckpt` are read. SpeechBrain's own loader would also run
whatever code the repository's `hyperparams.yaml` names.
"""

import pickle
from collections.abc import Sequence

import torch
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

from dejavox.audio import Samples
from dejavox.errors import DejavoxError
from dejavox.oneshot.models import weights
from dejavox.oneshot.models.interface import Embeddings, in_batches


class Ecapa:
    def __init__(self, source: str) -> None:
        file = weights.find(source, "embedding_model.ckpt")
        self.identity = f"ecapa:{weights.digest(file)}"
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
            width, bands, _ = state["blocks.0.conv.conv.weight"].shape
            self._network = ECAPA_TDNN(
                bands,
                channels=[width] * 4 + [len(state["mfa.conv.conv.weight"])],
                attention_channels=len(state["asp.tdnn.conv.conv.weight"]),
                lin_neurons=len(state["fc.conv.weight"]),
            )
            self._network.load_state_dict(state)
        except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, TypeError):
            raise DejavoxError(f"{file} is not the weights of a SpeechBrain ECAPA-TDNN.") from None
        self._network.eval().requires_grad_(False).to(self.device)
        self._fbank = Fbank(n_mels=bands).to(self.device)

    def embed(self, clips: Sequence[Samples]) -> Embeddings:
        with torch.no_grad():
            return in_batches(
                clips, lambda x: self.forward(torch.from_numpy(x).to(self.device)).cpu().numpy()
            )

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        features = self._fbank(batch)
        embeddings = self._network(features - features.mean(dim=1, keepdim=True))
        return torch.nn.functional.normalize(embeddings[:, 0])
