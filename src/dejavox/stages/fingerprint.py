"""Stage 1: a query becomes a posting, with its features and its keys. Audio ends here."""

import hashlib
import itertools
from typing import NamedTuple

import numpy as np

from dejavox.audio import RATE, Samples
from dejavox.audio.decode import Views, decode_views
from dejavox.audio.wav import to_wav
from dejavox.errors import Rejected
from dejavox.features import anchors, harmonics
from dejavox.features.adlsh import ad_lsh
from dejavox.features.analysis import Analysis, analyse
from dejavox.features.fbank import HOP, fbank, paper_fbank
from dejavox.ingest import chunks
from dejavox.ingest.fields import Reading, ResultReading, read_query
from dejavox.ingest.times import epoch_ms
from dejavox.rules import Rules
from dejavox.state import hashing
from dejavox.state.hashing import Keys
from dejavox.thresholds import Thresholds
from dejavox_schemas.internal import (
    AnchoredKey,
    ChannelKeys,
    Decision,
    Features,
    Fingerprint,
    KeyKind,
    Position,
    Posting,
    QueryInfo,
    Spot,
)
from dejavox_schemas.public import Query

# A key's bucket holds 0.4 s around the anchor, which is enough to turn most strangers away.
_EXCERPT_FRAMES = 12
# The keys of a clip of over 4 s travel with it, to show how much of it another clip shares.
_LONG_FRAMES = 128
_BLOCK_SAMPLES = RATE // 4
_NO_SPEECH = "silence, a steady tone or noise, or too little speech"


class AudioFeatures(NamedTuple):
    """The features and keys of a query's audio. With no views, it could not be checked."""

    views: list[Features]
    anchored_keys: list[AnchoredKey]
    channel_keys: tuple[ChannelKeys, ...] = ()
    ad_lsh: str = ""


class Fingerprinter:
    def __init__(self, rules: Rules, secret: bytes) -> None:
        self._rules, self._keys = rules, Keys(secret)
        self._salt, self._matrices = self._keys.salt, anchors.projections(secret)

    def __call__(self, query: Query, position: Position, received_ms: int) -> Fingerprint:
        """Fingerprint a query. `received_ms` stands in for a time that is missing or too late."""
        return self.with_samples(read_query(query), position, received_ms)[0]

    def with_samples(
        self, reading: Reading, position: Position, received_ms: int
    ) -> tuple[Fingerprint, Samples | None]:
        """Fingerprint a query, and also return its samples, if any, for the one-shot check."""
        query, dropped, refusal = reading
        views = None
        try:
            views = None if refusal else decode_views(query, self._rules.channel)
        except Rejected as error:
            refusal = str(error)
        posting = self._posting(query, views, position, received_ms)
        query_id = posting.query.id
        if views is None:
            return Fingerprint(
                query_id, position, "rejected", posting, refusal, None, dropped
            ), None
        if not posting.views:
            reason = chunks.REASON if chunks.is_chunk(views.main) else _NO_SPEECH
            unscorable = Fingerprint(
                query_id, position, "unscorable", posting, reason, None, dropped
            )
            return unscorable, views.main
        return Fingerprint(query_id, position, "scored", posting, dropped=dropped), views.main

    def of_result(self, reading: ResultReading, position: Position) -> Fingerprint:
        """Turn a late result into a decision. One with neither outcome nor score is left out."""
        query_id, accepted, score, tenant = reading
        if query_id is None:
            reason = "result has no id, so it names no query"
            return Fingerprint(str(position), position, "result", reason=reason)
        decision = Decision(self._keys.of_id(query_id), accepted, score, tenant)
        is_empty = accepted is None and score is None
        return Fingerprint(query_id, position, "result", decision=None if is_empty else decision)

    def warm_up(self) -> None:
        """Run the compiled loops once, so that no query waits for the compiler."""
        t = np.arange(RATE) / RATE
        buzz = 0.1 * np.sign(np.sin(2 * np.pi * (120 * t + 40 * t * t))) * (t < 0.5)
        self(Query(to_wav(buzz)), Position("warm-up"), 0)

    def _posting(
        self, query: Query, views: Views | None, position: Position, received_ms: int
    ) -> Posting:
        tenant, speaker, call = query.tenant or "", query.speaker or "", query.call or ""
        query_id, is_paper = query.id or str(position), self._rules.profile == "paper"
        features = AudioFeatures([], [])
        if views:
            features = self._as_published(views) if is_paper else self._features(tenant, views)
        audio = [view.data for view in views.all] if views else [memoryview(query.audio)]
        audio_hash = hashing.number(*(hashlib.sha256(a).digest() for a in audio), salt=self._salt)
        query_hash = hashing.number(tenant, speaker, query_id, audio_hash, salt=self._salt)
        # One sender's unchanged audio is one attempt, until the campaign stage finds a replay.
        sender = (speaker or call) if features.views and not is_paper else ""
        frame_count = len(views.main) // HOP + 1 if views else 0
        last_view = [
            key
            for key in features.anchored_keys
            if key.spot.view == len(features.views) - 1 and key.kind is not KeyKind.AD_LSH
        ]
        info = QueryInfo(
            query_hash=query_hash,
            attempt_id=hashing.number(tenant, sender, audio_hash) if sender else query_hash,
            audio_hash=audio_hash,
            time_ms=received_ms if query.time is None else min(epoch_ms(query.time), received_ms),
            id=query_id,
            tenant=tenant,
            speaker=speaker,
            source=query.source or "",
            call=call,
            accepted=query.accepted,
            position=position,
            block_hashes=self._block_hashes(views.main) if views and call else b"",
            frame_count=frame_count,
            anchor_keys=_abridged(last_view) if frame_count > _LONG_FRAMES else b"",
            channel_keys=features.channel_keys,
            score=query.score,
        )
        homes = {KeyKind.AD_LSH: features.ad_lsh, KeyKind.SPEAKER: speaker, KeyKind.CALL: call}
        kind, home = next(((k, v) for k, v in homes.items() if v), (KeyKind.QUERY, query_hash))
        # Two anchors may give the same key, and a bucket holds a query once.
        anchored = list({each.key: each for each in features.anchored_keys}.values())
        # Only an acceptance is final, so any other query may yet be given a decision.
        id_key = self._keys.of_id(query.id) if query.id and not query.accepted else b""
        home_key = self._keys.of_bucket(tenant, kind, home)
        return Posting(home_key, kind, info, features.views, anchored, id_key)

    def _features(self, tenant: str, views: Views) -> AudioFeatures:
        """Compute the features and the keys of each view that holds speech."""
        features: list[Features] = []
        anchored, channel_keys = [], []
        for view in views.all:
            if analysis := analyse(view, self._rules.thresholds):
                own = self._anchored_keys(tenant, analysis, len(features))
                features.append(analysis.clip)
                anchored += [*own, self._ad_lsh_key(tenant, analysis, len(features) - 1)]
                if any(view is party for party in views.parties):
                    channel_keys.append(ChannelKeys(_abridged(own), self._loudest_hash(view)))
        if not _are_different_speech(channel_keys, self._rules.thresholds):
            del channel_keys[1:]
        return AudioFeatures(features, anchored, tuple(channel_keys))

    def _as_published(self, views: Views) -> AudioFeatures:
        """Compute the `paper` profile's log FBANK and its Ad-LSH."""
        log_fbank = paper_fbank(views.main)
        if not len(log_fbank) or not harmonics.speech(fbank(views.main), self._rules.thresholds):
            return AudioFeatures([], [])
        features = log_fbank.astype("<f4").tobytes(), b""
        return AudioFeatures([features], [], ad_lsh=ad_lsh(log_fbank))

    def _anchored_keys(self, tenant: str, analysis: Analysis, view: int) -> list[AnchoredKey]:
        """Compute one view's anchored keys, in time order."""
        speech, found = analysis.speech, []
        for anchor in anchors.anchors(speech.energies, speech.level, self._matrices):
            kind = KeyKind.COARSE if anchor.coarse else KeyKind.FINE
            key = self._keys.of_bucket(tenant, kind, (anchor.family, anchor.symbols))
            found.append(AnchoredKey(key, kind, _excerpt(analysis, view, anchor.frame)))
        return found

    def _ad_lsh_key(self, tenant: str, analysis: Analysis, view: int) -> AnchoredKey:
        """Compute the Ad-LSH of a clip's loudest frames, which ignores their order and timing.

        Over all frames, the pauses would give nearly every clip the same hash, and one partition.
        """
        energies = analysis.speech.energies
        order = np.argsort(energies.sum(axis=1))[-self._rules.thresholds.reference_rank :]
        bits = ad_lsh(np.log(energies[order, ::2] + energies[order, 1::2]))
        key = self._keys.of_bucket(tenant, KeyKind.AD_LSH, bits)
        return AnchoredKey(key, KeyKind.AD_LSH, _excerpt(analysis, view, int(order[-1])))

    def _loudest_hash(self, samples: Samples) -> int:
        """Hash the loudest half second, at 8 bits because resampling may round differently."""
        peak = int(np.abs(samples).argmax())
        around = samples[max(peak - _BLOCK_SAMPLES, 0) : peak + _BLOCK_SAMPLES]
        levels = np.trim_zeros(np.rint(around * 128).astype(np.int64))
        return hashing.number(levels.tobytes(), salt=self._salt)

    def _block_hashes(self, samples: Samples) -> bytes:
        """Hash each whole quarter second to two bytes."""
        return b"".join(
            hashlib.sha256(self._salt + samples[at - _BLOCK_SAMPLES : at].data).digest()[:2]
            for at in range(_BLOCK_SAMPLES, len(samples) + 1, _BLOCK_SAMPLES)
        )


def _excerpt(analysis: Analysis, view: int, centre: int) -> Spot:
    start = analysis.clip.start_of_cut(centre, _EXCERPT_FRAMES)
    return Spot(view, start, start + _EXCERPT_FRAMES)


def _abridged(anchored: list[AnchoredKey]) -> bytes:
    return b"".join(each.key[:4] for each in anchored)


def _are_different_speech(channels: list[ChannelKeys], thresholds: Thresholds) -> bool:
    """Whether the channels hold different talkers. Two microphones on one share many keys."""
    keys = [set(np.frombuffer(channel.anchor_keys, "<u4").tolist()) for channel in channels]
    return any(
        len(a & b) <= thresholds.same_talker_share * min(len(a), len(b))
        for a, b in itertools.combinations(keys, 2)
    )
