"""Untrusted bytes to mono samples at 16 kHz, with FFmpeg kept away from files and the network."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import av
import numpy as np
import soxr
from av.container import InputContainer
from av.stream import Stream

from dejavox import limits
from dejavox.audio import RATE, Samples
from dejavox.errors import Rejected
from dejavox_schemas.public import Query

# The sender's word only ever picks from this table: it never reaches FFmpeg.
_DEMUXERS = {
    **dict.fromkeys(("pcm_s16le", "s16le", "pcm", "pcm16", "linear16", "slin"), "s16le"),
    **dict.fromkeys(("mulaw", "ulaw", "mu-law", "pcmu", "pcm_mulaw", "audio/x-mulaw"), "mulaw"),
    **dict.fromkeys(("alaw", "a-law", "pcma", "pcm_alaw", "audio/x-alaw"), "alaw"),
    "gsm": "gsm",
}
_HEADER = re.compile(rb"RIF[FX]|RF64|fLaC|OggS|ID3|#!AMR|NIST_1A|\x1aE\xdf\xa3|(?s:....)ftyp")
_CONTAINERS = "wav,flac,ogg,matroska,mov,mp3,aac,amr,nistsphere"
_OPTIONS = {
    # Playlist formats such as ffconcat and HLS would open whatever the sender names.
    "protocol_whitelist": "none",
    # Probing further takes six times as long as decoding a short WAV.
    "max_probe_packets": "1",
    "max_streams": "16",
    # Only for probing, which would decode cover art: a PNG of 1 KB can take 2 GB.
    "codec_whitelist": "none",
    # Bytes in one WAV packet: each is a trip through Python, but the first is probed whole.
    "max_size": "4096",
}
_AMR_RATES = {"amr_nb": 8_000, "amr_wb": 16_000}
_GSM_RATE, _GSM_FRAME_BYTES = 8_000, 33
# A downmix this far under the loudest channel, in power, has cancelled itself.
_CANCELLED = 0.01
# Channels that correlate this well differ only in level, or by 20 dB less than they hold.
_ONE_SOUND = 0.995


class Views(NamedTuple):
    """The mono signals that the verifier may hear. Any of them may be the attack."""

    main: Samples
    """The average of all channels or, if that cancels itself, the loudest channel."""
    cancelled: list[Samples]
    """The average, if it has cancelled itself."""
    parties: list[Samples]
    """If the channels are not all one sound, each different one."""

    @property
    def all(self) -> list[Samples]:
        return [*self.cancelled, *self.parties, self.main]


def decode(data: bytes, max_seconds: float = limits.MAX_SECONDS) -> Samples:
    """Decode one audio file, or raise `Rejected`."""
    return decode_views(Query(data), max_seconds=max_seconds).main


def decode_query(query: Query, channel: int | None = None) -> Samples:
    return decode_views(query, channel).main


def decode_views(
    query: Query, channel: int | None = None, max_seconds: float = limits.MAX_SECONDS
) -> Views:
    """With `channel`, which counts from 1, that channel is the only view."""
    if not query.audio:
        raise Rejected("audio is empty")
    channels = [np.ascontiguousarray(samples) for samples in _channels(query, max_seconds)]
    return _views(channels, channel)


def _channels(query: Query, max_seconds: float) -> list[Samples]:
    """A header outranks the declared encoding, which may be one setting for a whole topic."""
    demuxer = _DEMUXERS.get((query.encoding or "").strip().lower())
    try:
        if not demuxer:
            return _read_file(query.audio, max_seconds)
        if _HEADER.match(query.audio):
            with suppress(av.FFmpegError, OSError):  # Then they were samples, not a header.
                return _read_file(query.audio, max_seconds)
        return _read_headerless(query, demuxer, max_seconds)
    except (av.FFmpegError, OSError) as error:
        cause = "headerless with no encoding given"
        if query.encoding and not demuxer:
            cause = f"its encoding {query.encoding!r} is not one of pcm_s16le, mulaw, alaw and gsm"
        raise Rejected(
            f"audio is damaged, or not in a supported format, or {cause} ({error.strerror})"
        ) from None


def _read_file(audio: bytes, max_seconds: float) -> list[Samples]:
    # FFmpeg looks only at the first frames, and would take A-law's silence for GSM.
    is_gsm = all(byte >> 4 == 0xD for byte in audio[::_GSM_FRAME_BYTES])
    with _open(audio, None, {"format_whitelist": _CONTAINERS + ",gsm" * is_gsm}) as container:
        return _read(container, max_seconds)


def _read_headerless(query: Query, demuxer: str, max_seconds: float) -> list[Samples]:
    rate, channels = query.sample_rate, query.channels or 1
    if rate is None and demuxer != "gsm":
        raise Rejected("headerless audio needs a sample_rate")
    rate = _GSM_RATE if rate is None else rate
    _check_shape(rate, channels)
    options = {"format_whitelist": demuxer, "sample_rate": str(rate), "ch_layout": f"{channels}c"}
    with _open(query.audio, demuxer, options) as container:
        return _read(container, max_seconds)


def _open(audio: bytes, demuxer: str | None, options: dict[str, str]) -> InputContainer:
    file, options = io.BytesIO(audio), _OPTIONS | options
    return av.open(file, "r", format=demuxer, container_options=options, metadata_errors="ignore")


def _check_shape(rate: int, channels: int) -> None:
    if not limits.MIN_RATE_HZ <= rate <= limits.MAX_RATE_HZ:
        raise Rejected(
            f"sample rate of {rate} Hz is outside {limits.MIN_RATE_HZ} to {limits.MAX_RATE_HZ} Hz"
        )
    if not 1 <= channels <= limits.MAX_CHANNELS:
        raise Rejected(f"audio has {channels} channels; the limit is {limits.MAX_CHANNELS}")


def _read(container: InputContainer, max_seconds: float) -> list[Samples]:
    """Every channel of every track. Limits are counted while decoding: headers can lie."""
    streams = container.streams.audio
    if not streams:
        raise Rejected("file has no audio track")
    tracks: dict[int, list[av.AudioFifo]] = {stream.index: [] for stream in streams}
    seconds = dict.fromkeys(tracks, 0.0)
    total = 0
    for count, (index, frame) in enumerate(_frames(container)):
        rate, channels, runs = frame.sample_rate, frame.layout.nb_channels, tracks[index]
        _check_shape(rate, channels * len(tracks))
        seconds[index] += frame.samples / rate
        total += frame.samples * channels
        if seconds[index] > max_seconds + 0.1:
            raise Rejected(f"audio is longer than the limit of {max_seconds} s")
        if total > limits.MAX_SAMPLES:
            raise Rejected(f"audio decodes to over the limit of {limits.MAX_SAMPLES} samples")
        if count >= limits.MAX_FRAMES:
            raise Rejected(f"audio is cut into over the limit of {limits.MAX_FRAMES} frames")
        frame.pts = None
        try:
            runs[-1].write(frame)
        except (IndexError, ValueError):  # The first frame, or one of another rate or layout.
            runs.append(av.AudioFifo())
            runs[-1].write(frame)
    channels_read = [samples for fifos in tracks.values() for samples in _track(fifos)]
    if not channels_read:
        raise Rejected("audio holds no samples")
    return channels_read


def _frames(container: InputContainer) -> Iterator[tuple[int, av.AudioFrame]]:
    """With their tracks' numbers. The verifier hears what is left of a damaged file: so do we."""
    with suppress(av.FFmpegError):
        for packet in container.demux(*container.streams.audio):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                frames = [*_pause_in_amr(packet.stream)]
            for frame in frames:
                assert isinstance(frame, av.AudioFrame)
                yield packet.stream.index, frame


def _pause_in_amr(stream: Stream) -> list[av.AudioFrame]:
    """FFmpeg cannot decode the packets that AMR sends in a pause. Each stands for 20 ms."""
    decoder = stream.codec_context  # A stream in a codec that FFmpeg lacks has none.
    rate = _AMR_RATES.get(decoder.codec.canonical_name) if decoder else None
    if rate is None:
        return []
    silence = np.zeros((1, rate // 50), np.float32)
    frame = av.AudioFrame.from_ndarray(silence, format="fltp", layout="mono")
    frame.sample_rate = rate
    return [frame]


def _track(fifos: list[av.AudioFifo]) -> list[Samples]:
    """One track's channels. MP3 and AAC may change their rate or layout in mid-stream."""
    runs = [run for fifo in fifos if (frame := fifo.read()) and (run := _resample(frame)).size]
    if len(runs) == 1:
        return list(runs[0])
    count = max((len(run) for run in runs), default=0)
    return [np.concatenate([run[c % len(run)] for run in runs]) for c in range(count)]


def _resample(frame: av.AudioFrame) -> Samples:
    """Shape (channels, samples). FFmpeg's filter graph would cost 3 ms."""
    raw = frame.to_ndarray()
    if frame.format.is_packed:
        raw = raw.reshape(-1, frame.layout.nb_channels).T
    with np.errstate(over="ignore"):
        samples = raw.astype(np.float32)
    if raw.dtype.kind != "f":
        samples *= 2.0 ** (1 - 8 * raw.itemsize)
    if raw.dtype.kind == "u":
        samples -= 1
    # Also true of NaN. Float files may hold 32-bit integer values, but nothing larger.
    if raw.dtype.kind == "f" and not np.abs(samples).max(initial=0) <= 2.0**32:
        raise Rejected("audio holds samples that are not finite or far out of range")
    if frame.sample_rate != RATE:
        samples = soxr.resample(samples.T, frame.sample_rate, RATE).T
    return samples


def _views(channels: list[Samples], channel: int | None) -> Views:
    if len(channels) == 1:
        return Views(channels[0], [], [])
    if channel is not None:
        if channel > len(channels):
            raise Rejected(f"channel is set to {channel}, but the audio has {len(channels)}")
        return Views(channels[channel - 1], [], [])
    length = max(map(len, channels))
    channels = [np.pad(samples, (0, length - len(samples))) for samples in channels]
    mix = np.zeros(length, np.float32)
    for samples in channels:
        mix += samples / len(channels)
    parties: list[Samples] = []
    for samples in sorted(channels, key=lambda samples: -float(samples @ samples)):
        if samples.any() and not any(_is_one_sound(samples, party) for party in parties):
            parties.append(samples)
    if parties and mix @ mix < _CANCELLED * (parties[0] @ parties[0]):
        return Views(parties[0], [mix], [])
    return Views(mix, [], parties if len(parties) > 1 else [])


def _is_one_sound(a: Samples, b: Samples) -> bool:
    return abs(float(a @ b)) >= _ONE_SOUND * math.sqrt(float(a @ a) * float(b @ b))
