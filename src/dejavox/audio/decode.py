"""Untrusted bytes to mono samples at 16 kHz, with FFmpeg kept away from files and the network."""

import io
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from dejavox import limits
from dejavox.errors import Rejected

RATE = 16_000

Samples = NDArray[np.float32]

_DEMUXERS = {"pcm_s16le": "s16le", "mulaw": "mulaw", "alaw": "alaw", "gsm": "gsm"}
_CONTAINERS = "wav,flac,ogg,matroska,mov,mp3,aac,amr,nistsphere,gsm"
_OPTIONS = {
    # Playlist formats such as ffconcat and HLS would open whatever the sender names.
    "protocol_whitelist": "none",
    # Probing further takes six times as long as decoding a short WAV.
    "max_probe_packets": "1",
    "max_streams": "16",
}
# A downmix this far under the loudest channel, in power, has cancelled itself.
_CANCELLED = 0.01


@dataclass(frozen=True)
class Headerless:
    """What the sender must declare about audio that has no header."""

    encoding: str
    sample_rate: int
    channels: int = 1


def decode(
    data: bytes, *, headerless: Headerless | None = None, channel: int | None = None
) -> Samples:
    """Decode one audio file, or raise `Rejected`.

    Channels, of all tracks in order, are averaged unless `channel` (from 1) names one.
    """
    if not data:
        raise Rejected("audio is empty")
    try:
        with _open(data, headerless) as container:
            channels = _read(container)
    except (av.FFmpegError, OSError) as error:
        raise Rejected(f"audio is not in a supported format ({error.strerror})") from None
    samples = _mix(channels, channel)
    # Also true of NaN. Float files may hold 32-bit integer values, but nothing larger.
    if not np.abs(samples).max() <= 2.0**32:
        raise Rejected("audio holds samples that are not finite or far out of range")
    return samples


def _open(data: bytes, headerless: Headerless | None) -> InputContainer:
    demuxer, options = None, {**_OPTIONS, "format_whitelist": _CONTAINERS}
    if headerless:
        demuxer = _DEMUXERS.get(headerless.encoding)
        if demuxer is None:
            raise Rejected(f"encoding must be one of {', '.join(_DEMUXERS)}")
        _check_shape(headerless.sample_rate, headerless.channels)
        options |= {
            "format_whitelist": demuxer,
            "sample_rate": str(headerless.sample_rate),
            "ch_layout": f"{headerless.channels}c",
        }
    return av.open(
        io.BytesIO(data), "r", format=demuxer, container_options=options, metadata_errors="ignore"
    )


def _check_shape(rate: int, channels: int) -> None:
    if not limits.MIN_RATE_HZ <= rate <= limits.MAX_RATE_HZ:
        raise Rejected(
            f"sample rate of {rate} Hz is outside {limits.MIN_RATE_HZ} to {limits.MAX_RATE_HZ} Hz"
        )
    if not 1 <= channels <= limits.MAX_CHANNELS:
        raise Rejected(f"audio has {channels} channels; the limit is {limits.MAX_CHANNELS}")


def _read(container: InputContainer) -> list[Samples]:
    """Every channel of every track. Limits are counted while decoding: headers can lie."""
    streams = container.streams.audio
    if not streams:
        raise Rejected("file has no audio track")
    tracks: dict[int, list[av.AudioFrame]] = {stream.index: [] for stream in streams}
    seconds = dict.fromkeys(tracks, 0.0)
    total = 0
    for packet in container.demux(*streams):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            continue  # The verifier hears the rest of a damaged file, so the detector must too.
        index = packet.stream.index
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            _check_shape(rate, channels * len(tracks))
            seconds[index] += frame.samples / rate
            total += frame.samples * channels
            if seconds[index] > limits.MAX_SECONDS + 0.1:
                raise Rejected(f"audio is longer than the limit of {limits.MAX_SECONDS} s")
            if total > limits.MAX_SAMPLES:
                raise Rejected(f"audio decodes to over the limit of {limits.MAX_SAMPLES} samples")
            tracks[index].append(frame)
    channels_read = [samples for frames in tracks.values() for samples in _track(frames)]
    if not channels_read:
        raise Rejected("audio holds no samples")
    return channels_read


def _track(frames: list[av.AudioFrame]) -> list[Samples]:
    """One track's channels. MP3 and AAC may change their rate or layout in mid-stream."""
    runs = [
        run
        for _, same in itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.nb_channels))
        if (run := _resample(same)).size
    ]
    count = max((len(run) for run in runs), default=0)
    return [np.concatenate([run[c % len(run)] for run in runs]) for c in range(count)]


def _resample(frames: Iterable[av.AudioFrame]) -> Samples:
    """Shape (channels, samples)."""
    resampler = av.AudioResampler(format="flt", rate=RATE)
    resampled = [out for frame in (*frames, None) for out in resampler.resample(frame)]
    if not resampled:
        return np.empty((0, 0), np.float32)
    count = resampled[0].layout.nb_channels
    parts = [np.frombuffer(f.planes[0], np.float32, f.samples * count) for f in resampled]  # type: ignore[call-overload]
    return np.concatenate(parts).reshape(-1, count).T


def _mix(channels: list[Samples], channel: int | None) -> Samples:
    if len(channels) == 1:
        return channels[0]
    if channel is not None:
        if channel > len(channels):
            raise Rejected(f"channel is set to {channel}, but the audio has {len(channels)}")
        return channels[channel - 1]
    mix = np.zeros(max(map(len, channels)), np.float32)
    with np.errstate(all="ignore"):
        for samples in channels:
            mix[: len(samples)] += samples / len(channels)
        loudest = max(channels, key=lambda samples: float(samples @ samples))
        return loudest if mix @ mix < _CANCELLED * (loudest @ loudest) else mix
