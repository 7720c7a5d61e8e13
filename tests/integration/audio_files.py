"""One clip, saved in every form that a pipeline may carry."""

import io
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

from dejavox.audio import RATE

# PyAV has no AMR encoder. This is `voice(AMR_SEED, 3)`, saved by `sox voice.wav -C 7 voice.amr-nb`.
AMR, AMR_SEED = Path(__file__).with_name("voice.amr"), 7


def saved(x, container="WAV", subtype="PCM_16", rate=RATE, **options):
    """By libsndfile. `x` has shape (samples,) or (samples, channels)."""
    file = io.BytesIO()
    x = x if rate == RATE else soxr.resample(x, RATE, rate)
    soundfile.write(file, x, rate, subtype, format=container, **options)
    return file.getvalue()


class _Pipe(io.BytesIO):
    def seekable(self):
        return False

    seek = tell = None


def muxed(tracks, container, codec, rate=RATE, *, live=False, **options):
    """By FFmpeg. A live file cannot go back to fill in its lengths, like a browser's recording."""
    file = _Pipe() if live else io.BytesIO()
    with av.open(file, "w", format=container, container_options=options) as output:
        layouts = ["mono" if x.ndim == 1 else "stereo" for x in tracks]
        streams = [output.add_stream(codec, rate=rate, layout=layout) for layout in layouts]
        for x, layout, stream in zip(tracks, layouts, streams, strict=True):
            frame = av.AudioFrame.from_ndarray(x.reshape(1, -1), format="flt", layout=layout)
            frame.sample_rate, frame.pts = RATE, 0
            output.mux(stream.encode(frame))
            output.mux(stream.encode(None))
    return file.getvalue()


def with_lengths(wav, length):
    """A WAV whose writer did not know how long it would be."""
    at, size = wav.index(b"data") + 4, length.to_bytes(4, "little")
    return wav[:4] + size + wav[8:at] + size + wav[at + 4 :]


def _changing_mp3(x):
    bare = {"id3v2_version": "0", "write_xing": "0"}
    first, second = np.array_split(x, 2)
    return muxed([first], "mp3", "libmp3lame", 16_000, **bare) + muxed(
        [np.stack([second, second], axis=1)], "mp3", "libmp3lame", 44_100, **bare
    )


def _with_header(save):
    return lambda x: (save(x), {})


def _headerless(encoding, subtype, rate, channels=1, **options):
    declared = {"encoding": encoding, "sample_rate": rate, "channels": channels}
    return lambda x: (
        saved(np.stack([x] * channels, axis=1), "RAW", subtype, rate, **options),
        declared,
    )


_FILES = {
    "wav": saved,
    "wav 8 bit": lambda x: saved(x, subtype="PCM_U8"),
    "wav 24 bit 44.1 kHz": lambda x: saved(x, "WAVEX", "PCM_24", 44_100),
    "wav 32 bit 11 kHz": lambda x: saved(x, subtype="PCM_32", rate=11_025),
    "wav float 48 kHz": lambda x: saved(x, subtype="FLOAT", rate=48_000),
    "wav double": lambda x: saved(x, subtype="DOUBLE"),
    "wav mu-law": lambda x: saved(x, subtype="ULAW", rate=8_000),
    "wav A-law": lambda x: saved(x, subtype="ALAW", rate=8_000),
    "wav GSM": lambda x: saved(x, subtype="GSM610", rate=8_000),
    "wav ADPCM": lambda x: saved(x, subtype="IMA_ADPCM"),
    "wav of length 0": lambda x: with_lengths(saved(x), 0),
    "wav of length 0xFFFFFFFF": lambda x: with_lengths(saved(x), 0xFFFFFFFF),
    "wav mu-law of length 0": lambda x: with_lengths(saved(x, subtype="ULAW", rate=8_000), 0),
    "rf64": lambda x: saved(x, "RF64"),
    "wav big-endian": lambda x: saved(x, endian="BIG"),
    "wav 64 bit": lambda x: muxed([x], "wav", "pcm_s64le"),
    "w64": lambda x: saved(x, "W64"),
    "aiff": lambda x: saved(x, "AIFF"),
    "caf 44.1 kHz": lambda x: saved(x, "CAF", rate=44_100),
    "caf ADPCM": lambda x: muxed([x], "caf", "adpcm_ima_qt"),
    "au mu-law": lambda x: saved(x, "AU", "ULAW", 8_000),
    "flac": lambda x: saved(x, "FLAC"),
    "flac 24 bit 32 kHz": lambda x: saved(x, "FLAC", "PCM_24", 32_000),
    "mp3 22 kHz": lambda x: muxed([x], "mp3", "libmp3lame", 22_050),
    "mp3 that changes rate": _changing_mp3,
    "ogg vorbis": lambda x: saved(x, "OGG", "VORBIS"),
    "ogg opus": lambda x: muxed([x], "ogg", "libopus", 48_000),
    "webm": lambda x: muxed([x], "webm", "libopus", 48_000),
    "webm from a browser": lambda x: muxed([x], "webm", "libopus", 48_000, live=True),
    "m4a with moov last": lambda x: muxed([x], "ipod", "aac", 44_100),
    "mp4 in fragments": lambda x: muxed([x], "mp4", "aac", movflags="frag_keyframe+empty_moov"),
    "aac": lambda x: muxed([x], "adts", "aac", 24_000),
    "sphere": lambda x: saved(x, "NIST"),
    "sphere big-endian": lambda x: saved(x, "NIST", endian="BIG"),
    "sphere mu-law": lambda x: saved(x, "NIST", "ULAW", 8_000),
}
FORMATS = {name: _with_header(save) for name, save in _FILES.items()} | {
    "headerless PCM": _headerless("pcm_s16le", "PCM_16", 16_000),
    "headerless PCM stereo 48 kHz": _headerless("pcm_s16le", "PCM_16", 48_000, 2),
    "headerless L16": _headerless("L16", "PCM_16", 16_000, endian="BIG"),
    "headerless mu-law": _headerless("mulaw", "ULAW", 8_000),
    "headerless A-law": _headerless("alaw", "ALAW", 8_000),
    "headerless GSM": _headerless("gsm", "GSM610", 8_000),
}
"""From samples to the bytes and the query fields that declare them."""
