"""Audio as the rest of Dejavox sees it: mono float samples at 16 kHz, on a scale of ±1."""

import numpy as np
from numpy.typing import NDArray

RATE = 16_000

Samples = NDArray[np.float32]
