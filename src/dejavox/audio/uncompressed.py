"""Reads PCM, float and G.711 with libsndfile, in a fraction of the time that FFmpeg takes."""

import io
from contextlib import suppress

import numpy as np
import soundfile

from dejavox.audio.tracks import Form, Tracks, check_shape

_SUBTYPES = {"PCM_S8", "PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"}
# libsndfile reads these twice as fast as integers, and the scaled result is the same.
_16_BITS = {"PCM_16", "ULAW", "ALAW"}


class _File(io.BytesIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        """Seek, ignoring an invalid offset.

        A damaged header may point anywhere, and libsndfile's callbacks cannot raise.
        """
        with suppress(ValueError, OverflowError):
            super().seek(offset, whence)
        return self.tell()


def read_file(file: bytes, tracks: Tracks) -> bool:
    """Read an uncompressed file into `tracks`, and return whether that succeeded.

    Nothing is read if the container holds another codec or is not understood.
    """
    try:
        sound = soundfile.SoundFile(_File(file))
    except soundfile.LibsndfileError:
        return False
    with sound:
        if sound.subtype not in _SUBTYPES or not sound.frames:
            return False
        _read(sound, tracks)
    return True


def read_headerless(audio: bytes, subtype: str, endian: str, form: Form, tracks: Tracks) -> None:
    with soundfile.SoundFile(
        _File(audio), "r", form.rate, form.channels, subtype, endian, "RAW"
    ) as sound:
        _read(sound, tracks)


def _read(sound: soundfile.SoundFile, tracks: Tracks) -> None:
    check_shape(sound.samplerate, sound.channels)
    tracks.count(0, sound.samplerate, sound.channels, sound.frames)
    if sound.subtype in _16_BITS:
        samples = sound.read(sound.frames, "int16", always_2d=True) * np.float32(2**-15)
    else:
        samples = sound.read(sound.frames, "float32", always_2d=True)
    tracks.add(0, Form(sound.samplerate, sound.channels), samples.T)
