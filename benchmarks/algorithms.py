"""The detector against the paper taken literally, and its local DTW against other DTW libraries."""

import itertools
import math
import time
from collections import defaultdict

import numpy as np
import soundfile
from dtaidistance import dtw_ndim
from fastdtw import fastdtw
from librosa.filters import mel

from benchmarks import clips
from benchmarks.measure import Row, cpu_ms, interleaved_ms
from dejavox import Detector, Query
from dejavox.features import harmonics, signature
from dejavox.features.adlsh import ad_lsh
from dejavox.features.fbank import fbank, paper_fbank
from dejavox.matching.local_dtw import peaks
from tests.support.speech import CORPUS


def paper(scratch, scale):
    """Algorithm 2's FastDTW calls are counted exactly, and timed on a sample."""
    files = sorted((CORPUS / "passphrases").iterdir())
    filters, window, buckets = (
        mel(sr=16_000, n_fft=2048, n_mels=32),
        np.hanning(2048),
        defaultdict(list),
    )
    started = time.process_time()
    for path in files:
        x, _ = soundfile.read(path)
        frames = np.array([x[at : at + 2048] * window for at in range(0, len(x) - 2047, 512)])
        features = np.log(np.abs(np.fft.rfft(frames)) ** 2 @ filters.T + 1e-10)
        buckets[ad_lsh(features)].append(features)
    literal = time.process_time() - started
    large = [bucket for bucket in buckets.values() if len(bucket) > 10]
    pairs = [pair for bucket in large for pair in itertools.combinations(bucket, 2)]
    sample = [pairs[n] for n in np.random.default_rng(0).choice(len(pairs), math.ceil(300 * scale))]
    literal += len(pairs) * cpu_ms(lambda pair: fastdtw(*pair, dist=2), sample) / 1000

    for path in files[:30] * 2:
        Detector().check(Query(path.read_bytes()))
    detector = Detector()
    ours = cpu_ms(lambda path: detector.check(Query(path.read_bytes())), files) * len(files) / 1000
    basis = f"extrapolated from {len(sample)} of {len(pairs)} pairs"
    detail = f"{ours:.1f} s against {literal:.0f} s, {basis}"
    yield Row(
        f"All {len(files)} passphrases",
        literal / ours,
        "x faster than the literal paper",
        ">= 500",
        detail,
    )


def dtw(scratch, scale):
    features = [(paper_fbank(x), fbank(x)) for x in clips.originals()[: int(100 * scale) + 11]]
    scored = [
        (log, speech)
        for log, narrow in features
        if (speech := harmonics.speech(narrow)) is not None
    ]
    logs = list(itertools.pairwise(log.astype(float) for log, _ in scored))
    signatures = list(
        itertools.pairwise(signature.signature(speech.energies) for _, speech in scored)
    )
    peaks(signatures[0][0], signatures[0][1:])
    ours, fast, compiled = interleaved_ms(
        (lambda pair: peaks(pair[0], pair[1:]), signatures * 50),
        (lambda pair: fastdtw(*pair, dist=2), logs),
        (lambda pair: dtw_ndim.distance_fast(*pair), logs * 5),
    )
    yield Row(
        "One local DTW",
        fast / ours,
        "x faster than fastdtw",
        ">= 200",
        f"{1000 * ours:.0f} µs against {fast:.1f} ms",
    )
    yield Row(
        "One local DTW",
        compiled / ours,
        "x faster than dtaidistance's C",
        ">= 5",
        f"against {1000 * compiled:.0f} µs",
    )
