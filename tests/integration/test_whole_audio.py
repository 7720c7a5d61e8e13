"""Audio is read whole, or is refused by its cause. It is never cut short or read as noise."""

import base64
import io
import time
from contextlib import suppress

import av
import numpy as np
import pytest

from dejavox import Detector, Query, limits
from dejavox.audio import RATE
from dejavox.audio.decode import decode, decode_query
from dejavox.errors import Rejected
from tests.integration.audio_files import AMR, FORMATS, muxed, saved, with_lengths
from tests.support.speech import voice

X = decode(saved(voice(7, 3)))
LOSSLESS = ["WAV", "RF64", "W64", "AIFF", "CAF", "AU", "NIST", "FLAC"]
MULAW = {"encoding": "mulaw", "sample_rate": 8_000}


def pcm(x):
    return np.rint(x * 32768).astype(np.int16)


@pytest.mark.parametrize("container", LOSSLESS)
@pytest.mark.parametrize("endian", ["LITTLE", "BIG"])
def test_chunks_that_each_have_a_header_are_read_whole(container, endian):
    endian = "FILE" if container in ("RF64", "W64", "FLAC") else endian
    chunks = [saved(pcm(x), container, endian=endian) for x in np.split(X, 12)]
    assert np.array_equal(decode(b"".join(chunks)), X)


@pytest.mark.parametrize("length", [0, 0xFFFFFFFF])
def test_joined_chunks_that_give_no_length(length):
    chunks = [with_lengths(saved(pcm(x)), length) for x in np.split(X, 12)]
    assert np.array_equal(decode(b"".join(chunks)), X)


@pytest.mark.parametrize(
    "names",
    [
        ("wav GSM", "wav float 48 kHz"),
        ("ogg vorbis", "ogg opus"),
        ("webm", "webm from a browser"),
        ("m4a with moov last", "mp4 in fragments"),
        ("mp3 22 kHz", "mp3 22 kHz"),
    ],
)
def test_joined_compressed_files_are_read_whole(names):
    joined = b"".join(FORMATS[name](X)[0] for name in names)
    assert len(decode(joined)) / RATE == pytest.approx(6, abs=0.2)


def test_joined_amr_files_are_read_whole():
    assert len(decode(AMR.read_bytes() * 2)) == 6 * RATE


@pytest.mark.parametrize("container", ["WAV", "W64", "AIFF", "CAF", "AU"])
@pytest.mark.parametrize("declared", [0, 4_000])
def test_a_header_that_was_written_before_the_rest_of_the_audio(container, declared):
    start, whole = saved(pcm(X[:declared]), container), saved(pcm(X), container)
    assert np.array_equal(decode(start + whole[len(start) :]), X)


def test_tags_after_the_samples_are_not_heard():
    note = b"ICMT" + (2_000).to_bytes(4, "little") + b"x" * 2_000
    tags = b"LIST" + (len(note) + 4).to_bytes(4, "little") + b"INFO" + note
    id3 = b"ID3\x03\0\0\0\0\x10\0" + bytes(2_048)
    wav = saved(pcm(X))
    for tagged in (wav + tags, wav + id3, id3 + wav, wav + b"TAG" + bytes(125)):
        assert np.array_equal(decode(tagged), X)


def test_a_second_data_chunk_is_heard():
    first, second = (saved(pcm(x)) for x in np.split(X, 2))
    assert len(decode(first + second[36:])) == pytest.approx(len(X), abs=4)


def test_samples_that_spell_a_header_split_nothing():
    wav = saved(pcm(X))
    assert len(decode(wav[:9_000] + wav[:44] + wav[9_044:])) == len(X)


def _unknown_codec():
    wav = saved(X, subtype="ULAW")
    return wav[:20] + b"\x32\x01" + wav[22:]


def _webm_in_two():
    webm = muxed([X], "webm", "libopus", 48_000, live=True, cluster_time_limit="500")
    at = webm.rindex(b"\x1fC\xb6u")
    return webm[:at], webm[at:]


def _mostly_lost():
    m4a = muxed([X], "ipod", "aac")
    start, end = m4a.index(b"mdat") + 2_000, m4a.index(b"moov") - 4
    return m4a[:start] + b"\x55" * (end - start) + m4a[end:]


REFUSED = {
    "WAV file is in an unknown codec": _unknown_codec,
    "WebM header at byte .* out of order": lambda: b"".join(reversed(_webm_in_two())),
    "chunk of a WebM recording": lambda: _webm_in_two()[1],
    "MP4 file is damaged": lambda: muxed([X], "ipod", "aac")[:5_000],
    "most of its frames cannot be decoded": _mostly_lost,
    "big-endian WAV file is damaged": lambda: saved(X, endian="BIG")[:30],
    "different kinds, WAV and FLAC": lambda: saved(X) + saved(X, "FLAC"),
    "over the limit of 1000 files": lambda: saved(X[:16]) * (limits.MAX_FILES + 1),
    "longer than the limit of 180 s": lambda: saved(np.zeros(100 * RATE), "FLAC") * 2,
    "base64 that was encoded twice": lambda: base64.b64encode(saved(X)),
}


@pytest.mark.parametrize("cause", REFUSED)
@pytest.mark.parametrize("declared", [{}, MULAW], ids=["", "declared"])
def test_a_refusal_names_its_cause_whatever_encoding_is_declared(cause, declared):
    with pytest.raises(Rejected, match=cause):
        decode_query(Query(REFUSED[cause](), **declared))


def test_a_cut_file_prints_nothing(capfd):
    for audio in (saved(X, "CAF", "ALAC_16"), muxed([X], "wav", "libmp3lame")):
        for length in range(60, 300):
            with suppress(Rejected):
                decode(audio[:length])
    assert capfd.readouterr() == ("", "")


def test_other_bytes_are_not_decoded_as_gsm():
    with pytest.raises(Rejected, match="not made of GSM frames"):
        decode_query(Query(saved(X, "RAW"), encoding="gsm"))


def _restless(container, codec, forms, frames):
    """A stream whose frames take turns among `forms`, each of which is a rate and a layout."""
    packets, header = [], b""
    for rate, layout in forms:
        file = io.BytesIO()
        with av.open(file, "w", format=container) as output:
            stream = output.add_stream(codec, rate, {"frame_size": "16"}, layout=layout)
            zeros = np.zeros((1, 8_192 * stream.layout.nb_channels), np.int16)
            frame = av.AudioFrame.from_ndarray(zeros, format="s16", layout=layout)
            frame.sample_rate, frame.pts = rate, 0
            output.mux(stream.encode(frame))
        with av.open(io.BytesIO(file.getvalue())) as written:
            found = [packet for packet in written.demux() if packet.size]
            header = header or file.getvalue()[: found[0].pos]
            packets.append([bytes(packet) for packet in found])
    turns = (packets[n % len(forms)] for n in range(frames))
    return header + b"".join(each[n % len(each)] for n, each in enumerate(turns))


@pytest.mark.parametrize(
    "forms",
    [[(44_100, "mono"), (48_000, "mono")], [(48_000, "mono"), (48_000, "stereo")]],
    ids=["rate", "layout"],
)
@pytest.mark.parametrize(("container", "codec"), [("flac", "flac"), ("adts", "aac")])
def test_a_file_that_changes_on_every_frame_is_refused_quickly(container, codec, forms):
    audio = _restless(container, codec, forms, 90_000)
    with Detector() as detector:
        started = time.process_time()
        verdict = detector.check(Query(audio))
        assert time.process_time() - started < 1
    assert "changes its rate or layout" in verdict.reason
