"""The `paper` profile against Algorithm 2, written out as a batch job."""

import itertools
from collections import defaultdict

import numpy as np
from fastdtw import fastdtw
from scipy.sparse.csgraph import connected_components

from dejavox.audio.decode import decode
from dejavox.audio.wav import to_wav
from dejavox.demo import CLIPS
from dejavox.features.adlsh import ad_lsh
from dejavox.features.fbank import paper_fbank
from dejavox.lab.bench import Bench, LabFingerprinter
from dejavox.matching import paper
from dejavox.rules import Rules
from tests.support.speech import probes, voice


def spoken(number):
    return decode((CLIPS / f"synthetic-sentence-{number}.opus").read_bytes())[4_000:22_000]


def algorithm_2(clips):
    features = [paper_fbank(decode(to_wav(x))) for x in clips]
    buckets = defaultdict(list)
    for n, each in enumerate(features):
        buckets[ad_lsh(each)].append(n)
    adversarial = []
    for bucket in (bucket for bucket in buckets.values() if len(bucket) > 10):
        similar = np.zeros((len(bucket), len(bucket)))
        for (i, a), (j, b) in itertools.combinations(enumerate(bucket), 2):
            x, y = features[a], features[b]
            similar[i, j] = fastdtw(x, y, dist=2)[0] / (len(x) + len(y)) <= 1.5
        count, labels = connected_components(similar, directed=False)
        clusters = ({bucket[i] for i in np.flatnonzero(labels == c)} for c in range(count))
        adversarial += [cluster for cluster in clusters if len(cluster) > 10]
    return adversarial


def test_final_clusters_are_algorithm_2s():
    rng = np.random.default_rng(0)
    clips = [
        x for seed, n in ((1, 18), (2, 18), (3, 10)) for x in probes(spoken(seed), n, sigma=1e-4)
    ]
    # The first attack's hash, but too quiet to be in its cluster.
    clips += [x / 3 for x in probes(spoken(1), 5, seed=9, sigma=1e-4)]
    clips += [voice(seed, 1) for seed in range(10, 25)]
    clips = [clips[n] for n in rng.permutation(len(clips))]
    fingerprinter, bench = LabFingerprinter(Rules("paper"), 0), Bench(Rules("paper"))
    verdicts = [bench.show(fingerprinter(x)).verdict for x in clips]

    found = [{int(member.id[1:]) for member in finding.members} for finding in bench.findings()]
    expected = algorithm_2(clips)
    assert len(expected) == 2
    assert sorted(map(sorted, found)) == sorted(map(sorted, expected))
    assert "suspect" not in verdicts
    assert verdicts.count("adversarial") == sum(len(cluster) - 10 for cluster in expected)


def test_the_exact_bound_changes_no_answer():
    clips = [paper_fbank(x).tobytes() for seed in (1, 2) for x in probes(voice(seed, 1), 2)]
    for a, b in itertools.combinations(clips, 2):
        distance = paper.distance(a, b)
        assert paper.is_similar(a, b, distance)
        assert not paper.is_similar(a, b, distance * 0.99)
