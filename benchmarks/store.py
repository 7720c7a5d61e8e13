"""A real RocksDB store with a million queries in it, and what a campaign costs to store."""

import itertools
import shutil
import time
from collections import Counter

import msgspec
import numpy as np

from benchmarks import clips
from benchmarks.measure import Row, cpu_ms, interleaved_ms
from dejavox import thresholds
from dejavox.audio.wav import to_wav
from dejavox.lab.bench import LabFingerprinter
from dejavox.rules import Rules
from dejavox.runtime.embedded import Embedded
from dejavox.stages import hashing
from dejavox.stages.cluster import bucket
from dejavox.stages.cluster.stage import ClusterStage
from dejavox.state.rocks import RocksStore
from dejavox.state.table import GROUP_BYTES, Table
from dejavox_schemas.internal import KeyKind, Posting
from tests.support.speech import probes

_RULES = Rules()
_NOW_MS = 1_700_000_000_000
_HASHED = (KeyKind.AD_LSH, KeyKind.COARSE, KeyKind.FINE)


class Skew:
    """How often real queries land on each key, measured on a sample of distinct ones."""

    def __init__(self, fingerprints):
        postings = [posting for fingerprint in fingerprints for posting in fingerprint.postings]
        self.queries, self.counts = len(fingerprints), Counter((p.kind, p.key) for p in postings)
        self.per_query = {
            kind: sum(p.kind is kind for p in postings) / len(fingerprints) for kind in _HASHED
        }
        self._mean = {
            kind: sum(n * (n - 1) for (k, _), n in self.counts.items() if k is kind)
            / self.per_query[kind]
            / self.queries**2
            for kind in _HASHED
        }

    def rate(self, posting):
        """Per query: halfway between the key's own count, which is sparse, and its kind's mean."""
        others = max(self.counts[posting.kind, posting.key] - 1, 0)
        return (others / self.queries + self._mean[posting.kind]) / 2


class Filler:
    """Other people's postings, with real signatures that match none of the measured queries."""

    def __init__(self, fingerprinter):
        fingerprints = (
            fingerprinter(x, speaker="filler", source="192.0.2.1") for x in clips.originals("tune")
        )
        self._real = [f.postings[0] for f in fingerprints if f.outcome == "scored"]
        self._numbers, self._written = itertools.count(), 0

    def posting(self, key, kind):
        n = next(self._numbers)
        model, number = self._real[n % len(self._real)], n * 0x9E3779B97F4A7C15 % 2**64
        query = msgspec.structs.replace(
            model.query, query_hash=number, attempt_id=number, audio_hash=number, id=f"filler-{n}"
        )
        return Posting(key, kind, query, model.features)

    def fill(self, store, queries, skew, visited, rng):
        """`visited` are the postings to come. Their buckets get their share, up to the cap."""
        sizes = {}
        for posting in visited:
            if posting.kind is KeyKind.SPEAKER:
                sizes[posting.key] = 5
            else:
                sizes[posting.key] = min(
                    rng.poisson(skew.rate(posting) * queries), thresholds.HASH_BUCKET_ROWS
                )
        # Every other row is kept, as if no bucket were capped: the largest store that there can be.
        rest = max(int(queries * (1 + sum(skew.per_query.values()))) - sum(sizes.values()), 0)
        keys = rng.bytes(rest * GROUP_BYTES)
        others = ((keys[at : at + GROUP_BYTES], 1) for at in range(0, len(keys), GROUP_BYTES))
        rows = ((key, n) for key, size in sizes.items() for n in range(size))
        every = max(rest // max(sum(sizes.values()), 1), 1)
        table = Table(store, _RULES.keep_ms)
        table.now_ms = _NOW_MS
        mixed = rng.permutation(np.array(list(rows), object))
        for key, number in itertools.chain.from_iterable(
            itertools.chain([row], itertools.islice(others, every)) for row in mixed
        ):
            self._write(table, key, number)
        for key, number in others:
            self._write(table, key, number)
        table.commit_all()

    def _write(self, table, key, number):
        posting = self.posting(key, KeyKind.FINE)
        self._written += 1
        query = posting.query
        bucket.write(
            table, key, bucket.Row(number, query, posting.features, query.query_hash, slot=number)
        )
        if self._written % 4_096 == 0:
            table.commit_all()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def full(scratch, scale):
    fingerprinter, rng = LabFingerprinter(_RULES, 0), np.random.default_rng(0)
    sample = [fingerprinter(x) for x in clips.speech(int(11_000 * scale))]
    load = Counter(int.from_bytes(p.key) % 12 for f in sample for p in f.postings)
    load.update(int.from_bytes(hashing.digest(n // 5)) % 12 for n in range(len(sample)))
    yield Row(
        "The busiest of 12 cluster partitions",
        12 * max(load.values()) / load.total(),
        "x the mean",
        "<= 1.3",
        f"{len(sample)} queries",
    )

    skew, filler, speech = Skew(sample), Filler(fingerprinter), clips.originals()
    timed = [
        (to_wav(x), f"customer-{n}")
        for n, x in enumerate(clips.speech(int(1_000 * scale), skip=len(speech)))
    ]
    attacks = [
        [
            fingerprinter(copy, speaker=f"victim-{a}-{n * (a % 2)}")
            for n, copy in enumerate(probes(x, 5, a))
        ]
        for a, x in enumerate(speech[: int(120 * scale)])
    ]
    visited = [p for wav, who in timed for p in fingerprinter(wav, speaker=who).postings]
    visited += [p for attack in attacks for f in attack for p in f.postings]
    runs, stores = [], []
    for queries in (10_000, int(1_000_000 * scale)):
        stores.append(RocksStore(scratch / f"store-{queries}"))
        filler.fill(stores[-1], queries, skew, visited, rng)
        stores[-1].close()
        stores[-1] = RocksStore(scratch / f"store-{queries}")
        runs.append(Embedded(_RULES, lambda: _NOW_MS, stores[-1]))
    while cpu_ms(time.sleep, [1]) > 50:  # Until RocksDB's threads have finished compacting.
        pass
    small, large = interleaved_ms(
        *((lambda q, run=run: run.check(fingerprinter(q[0], speaker=q[1])), timed) for run in runs)
    )
    yield Row(
        f"A query with {queries:,} stored",
        large / small,
        "x with 10,000",
        "<= 1.5",
        f"{large:.2f} ms against {small:.2f} ms",
    )
    on_disk = size_of(scratch / f"store-{queries}")
    yield Row(
        "Stored for each query",
        on_disk / queries / 1000,
        "KB",
        "<= 8",
        "on disk, against the paper's 67.2 KB",
    )

    caught = [_slow_attack(attack, runs[-1], stores[-1], skew, filler, rng) for attack in attacks]
    for name, own in (("one account", caught[::2]), ("rotating accounts", caught[1::2])):
        yield Row(
            f"Attacks 40,000 queries apart, {name}",
            100 * np.mean(own),
            "% caught by the 5th",
            ">= 95",
            f"of {len(own)}",
        )
    for store in stores:
        store.close()
    shutil.rmtree(scratch / f"store-{queries}")


def _slow_attack(attack, run, store, skew, filler, rng):
    """Of the genuine queries in between, only those that land in the attack's buckets matter."""
    hashed = {p.key: p for f in attack for p in f.postings if p.kind is not KeyKind.SPEAKER}
    table = Table(store, _RULES.keep_ms)
    table.now_ms = _NOW_MS
    for fingerprint in attack:
        if run.check(fingerprint).campaign:
            return True
        for posting in hashed.values():
            for _ in range(rng.poisson(skew.rate(posting) * 40_000)):
                ClusterStage(table, _RULES).process(
                    filler.posting(posting.key, posting.kind), _NOW_MS
                )
        table.commit_all()
    return False


def campaign(scratch, scale):
    """Fifty real probes, sent over and over under new identities to save fingerprinting."""
    fingerprinter, count, alerts = LabFingerprinter(_RULES, 0), int(100_000 * scale), []
    fingerprints = [fingerprinter(x, speaker="victim") for x in probes(clips.originals()[0], 50)]
    store = RocksStore(scratch / "campaign")
    run = Embedded(_RULES, lambda: _NOW_MS, store)
    for n in range(count):
        model, number = fingerprints[n % 50], hashing.number(n)
        query = msgspec.structs.replace(
            model.postings[0].query,
            query_hash=number,
            attempt_id=number,
            audio_hash=number,
            id=f"q{n}",
        )
        postings = [msgspec.structs.replace(p, query=query) for p in model.postings]
        run.check(msgspec.structs.replace(model, postings=postings))
        run.deliver(alerts.append)
    store.purge(_NOW_MS + 1, every_ms=0)
    store.close()
    yield Row(
        f"A campaign of {count:,} queries",
        len(alerts),
        "alerts",
        detail=f"last count {alerts[-1].count:,}",
    )
    yield Row(
        "Stored for each query of that campaign",
        size_of(scratch / "campaign") / count / 1000,
        "KB",
        "<= genuine",
    )
