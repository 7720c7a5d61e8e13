"""The bit-packed signature that two clips are compared by: 10 bytes a frame, 940 for 3 s.

A frame is a sign bit for each of 64 bands, and then a bit for each group of four bands that says
whether its signs mean anything. Band `4g + r` is sign bit `16r + g`, so four copies of the 16 group
bits, side by side, mask the signs.
"""

import numpy as np
from numpy.typing import NDArray

from dejavox.detect import harmonics
from dejavox.detect.fbank import Frames

Signature = NDArray[np.uint16]
"""Shape (frames, 5)."""

FRAME_BYTES = 10

_ENVELOPE_BANDS = 25
_TREND_FRAMES = 5
_MARKED_DB = 0.2


def signature(energies: Frames) -> bytes:
    """From 64 bands of energies that have had their floor added."""
    pattern = harmonics.pattern(energies, bands=_ENVELOPE_BANDS, frames=_TREND_FRAMES)
    groups = np.ascontiguousarray(pattern.reshape(-1, 16, 4).transpose(0, 2, 1))
    marked = np.abs(groups).sum(axis=1, keepdims=True) > 4 * _MARKED_DB
    bits = np.concatenate([(groups > 0) & marked, marked], axis=1)
    return np.packbits(bits, bitorder="little").tobytes()


def view(packed: bytes) -> Signature:
    return np.frombuffer(packed, "<u2").reshape(-1, 5)


def cut(packed: bytes, centre: int, frames: int) -> bytes:
    """Up to `frames` frames, as nearly centred on frame `centre` as the ends allow."""
    start = max(0, min(centre - frames // 2, len(packed) // FRAME_BYTES - frames))
    return packed[start * FRAME_BYTES : (start + frames) * FRAME_BYTES]


def blank(packed: bytes, start: int, stop: int) -> bytes:
    """With nothing marked in those frames."""
    frames = view(packed).copy()
    frames[max(start, 0) : stop] = 0
    return frames.tobytes()


def unpack(packed: bytes) -> NDArray[np.int8]:
    """Shape (frames, 64), with 1 or -1 for a marked band and 0 for any other."""
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").view(np.int8)
    planes = bits.reshape(-1, 5, 16)
    return ((2 * planes[:, :4] - 1) * planes[:, 4:]).reshape(-1, 64)


def marked(packed: bytes) -> int:
    """The number of marked bands."""
    return 4 * int(np.bitwise_count(view(packed)[:, 4]).sum())
