"""Finds the encoding in which headerless audio is plainly speech, for `doctor` to advise."""

from contextlib import suppress

import msgspec
import numpy as np
import scipy.signal

from dejavox.audio import RATE, Samples
from dejavox.audio.decode import decode_query
from dejavox.errors import Rejected
from dejavox.features.analysis import analyse
from dejavox.settings import CHOICES
from dejavox_schemas.public import Query

# In log spectral flatness. A wrong reading of speech is typically 1 to 2 above the right one.
_FLATTER = 0.3


def better_encoding(query: Query) -> str | None:
    """Suggest an encoding that fits the audio better than the declared one, or return None.

    It must give speech, and a far more peaked spectrum than the others do. Speech has a peaked
    spectrum, and gains broadband noise when it is read in a wrong encoding.
    """
    readings: dict[bytes, tuple[str | None, Samples]] = {}
    for encoding in (query.encoding, *CHOICES["encoding"]):
        with suppress(Rejected):
            samples = decode_query(msgspec.structs.replace(query, encoding=encoding))
            if len(samples) >= RATE // 10:
                # Two names may give one reading, and then the declared name is kept.
                readings.setdefault(samples.tobytes(), (encoding, samples))
    if len(readings) < 2:
        return None
    (best, samples), (_, next_best), *_ = sorted(readings.values(), key=lambda r: _flatness(r[1]))
    stands_out = _flatness(next_best) - _flatness(samples) > _FLATTER
    return best if best != query.encoding and stands_out and analyse(samples) else None


def _flatness(samples: Samples) -> float:
    telephone = scipy.signal.welch(samples, nperseg=256)[1][2:56] + 1e-20
    return float(np.log(telephone).mean() - np.log(telephone.mean()))
