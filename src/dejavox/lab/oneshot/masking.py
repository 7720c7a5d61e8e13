"""A psychoacoustic model: how much added sound a clip hides, by frame and frequency."""

import numpy as np
import torch
from torch import Tensor

from dejavox.audio import RATE

_FRAME, _HOP = 512, 256
# The clip's loudest bin is taken to be played at this level.
_LOUDEST_DB = 96


def threshold(x: Tensor) -> Tensor:
    """Compute the masking threshold, as power of shape (clips, bins, frames).

    Every bin masks its neighbours, on the Bark scale.
    """
    khz = np.maximum(np.fft.rfftfreq(_FRAME, 1 / RATE), 20) / 1000
    bark = 13 * np.arctan(0.76 * khz) + 3.5 * np.arctan((khz / 7.5) ** 2)
    above = bark[:, None] - bark
    # Schroeder's spreading function, under the masker by the offset of a tone.
    spread_db = 15.81 + 7.5 * (above + 0.474) - 17.5 * np.hypot(1, above + 0.474)
    spread = x.new_tensor(10 ** ((spread_db - 6.025 - 0.275 * bark) / 10))
    # Terhardt's threshold of hearing in quiet.
    quiet_db = 3.64 * khz**-0.8 - 6.5 * np.exp(-0.6 * (khz - 3.3) ** 2) + 1e-3 * khz**4
    quiet = x.new_tensor(10 ** ((quiet_db - _LOUDEST_DB) / 10))[:, None]
    power = _power(x)
    return spread @ power + quiet * power.amax(dim=(1, 2), keepdim=True)


def audible(delta: Tensor, limit: Tensor) -> Tensor:
    """Return each clip's energy above the threshold, on the scale of a sum of squared samples."""
    return (_power(delta) - limit).relu().sum(dim=(1, 2)) * (8 * 2 * _HOP / 3 / _FRAME**2)


def inverse_stft(spectrum: Tensor, length: int) -> Tensor:
    """Convert a spectrum, shaped like one clip's threshold, back to samples."""
    return torch.istft(spectrum, _FRAME, _HOP, window=torch.hann_window(_FRAME), length=length)


def _power(x: Tensor) -> Tensor:
    window = torch.hann_window(_FRAME, device=x.device)
    spectrum = torch.stft(x, _FRAME, _HOP, window=window, pad_mode="constant", return_complex=True)
    return spectrum.real.square() + spectrum.imag.square()
