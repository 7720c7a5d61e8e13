"""Downsampling to 8 kHz.

The `default` profile looks only below 3,600 Hz, so this halves the cost of its STFTs.
"""

from typing import NewType

import numpy as np

from dejavox import audio
from dejavox.audio import Samples
from dejavox.features.compiled import compiled

Narrowband = NewType("Narrowband", Samples)
"""Samples at 8 kHz.

The amplitude is doubled, so that a window of half as many samples has the same spectrum.
"""

RATE = audio.RATE // 2

# A half-band filter, flat to 3,600 Hz and 100 dB down from 4,400 Hz. Apart from its centre, its
# even taps are zero, so these are the odd ones on one side.
_PAIRS = 32
_ODD = np.arange(1, 2 * _PAIRS, 2)
_TAPS = (np.sinc(_ODD / 2) * np.kaiser(4 * _PAIRS + 1, 10)[2 * _PAIRS + _ODD]).astype(np.float32)


def narrowband(samples: Samples) -> Narrowband:
    return Narrowband(_decimate(samples, _TAPS))


@compiled
def _decimate(samples: Samples, taps: Samples) -> Samples:
    count = len(samples) // 2
    out, odd = np.empty(count, np.float32), np.zeros(count + 2 * _PAIRS, np.float32)
    for n in range(count):
        out[n], odd[n + _PAIRS] = samples[2 * n], samples[2 * n + 1]
    for n in range(count):
        total, at = out[n], np.uintp(n)
        for k in range(_PAIRS):
            total += taps[k] * (odd[at + np.uintp(_PAIRS + k)] + odd[at + np.uintp(_PAIRS - 1 - k)])
        out[n] = total
    return out
