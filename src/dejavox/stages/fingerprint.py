"""Stage 1: a query becomes postings, one for each bucket that it belongs in. Audio ends here."""

import hashlib
import itertools
from typing import NamedTuple

import numpy as np

from dejavox import limits
from dejavox.audio import RATE, Samples
from dejavox.audio.decode import Views, decode_views
from dejavox.audio.wav import to_wav
from dejavox.errors import Rejected
from dejavox.features import anchors, harmonics
from dejavox.features.adlsh import ad_lsh
from dejavox.features.analysis import Analysis, analyse
from dejavox.features.clip import concatenate
from dejavox.features.fbank import HOP, fbank
from dejavox.ingest import chunks
from dejavox.ingest.fields import Reading, read_query
from dejavox.ingest.times import epoch_ms
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox_schemas.internal import ChannelKeys, Fingerprint, KeyKind, Position, Posting, QueryInfo
from dejavox_schemas.public import Query

# A hash key's posting holds 4 s around its anchor, so cost grows in step with a clip's length.
POSTING_FRAMES = 128
# Comparing two postings costs the product of their lengths, so many long channels share a limit.
_ACCOUNT_FRAMES = 2 * (limits.MAX_SECONDS + 1) * RATE // HOP
_BLOCK_SAMPLES = RATE // 4
_NO_SPEECH = "silence, a steady tone or noise, or too little speech"


class _Filing(NamedTuple):
    """A posting that has yet to be given its query."""

    key: bytes
    kind: KeyKind
    features: bytes
    sketch: bytes = b""


class _Filed(NamedTuple):
    filings: list[_Filing]
    has_speech: bool
    anchor_keys: bytes = b""
    channel_keys: tuple[ChannelKeys, ...] = ()


class Fingerprinter:
    def __init__(self, rules: Rules, secret: bytes) -> None:
        self._rules = rules
        self._salt = hashlib.blake2b(secret, person=b"dejavox salt").digest()
        self._matrices = anchors.projections(secret)

    def __call__(self, query: Query, position: Position, received_ms: int) -> Fingerprint:
        """`received_ms` stands in for a missing time, and bounds one that is in the future."""
        return self.with_samples(read_query(query), position, received_ms)[0]

    def with_samples(
        self, reading: Reading, position: Position, received_ms: int
    ) -> tuple[Fingerprint, Samples | None]:
        """The fingerprint and, unless the query is rejected, its samples for the one-shot check."""
        query, dropped, refusal = reading
        query_id = query.id or str(position)
        time_ms = received_ms if query.time is None else min(epoch_ms(query.time), received_ms)
        try:
            if refusal:
                raise Rejected(refusal)
            views = decode_views(query, self._rules.channel)
        except Rejected as error:
            return Fingerprint(
                query_id, position, "rejected", [], str(error), dropped=dropped
            ), None

        samples, frame_count = views.main, len(views.main) // HOP + 1
        tenant, speaker, call = query.tenant or "", query.speaker or "", query.call or ""
        if self._rules.profile == "paper":
            filed = self._file_as_published(tenant, samples)
        else:
            filed = self._file(tenant, speaker, views)

        view_hashes = (hashlib.sha256(view.data).digest() for view in views.all)
        audio_hash = hashing.number(*view_hashes, salt=self._salt)
        query_hash = hashing.number(tenant, speaker, query_id, audio_hash, salt=self._salt)
        # One sender's unchanged audio is one attempt, until the campaign stage finds a replay.
        sender = (speaker or call) if self._rules.profile == "default" else ""
        info = QueryInfo(
            query_hash=query_hash,
            attempt_id=hashing.number(tenant, sender, audio_hash) if sender else query_hash,
            audio_hash=audio_hash,
            time_ms=time_ms,
            id=query_id,
            tenant=tenant,
            speaker=speaker,
            source=query.source or "",
            call=call,
            accepted=query.accepted,
            position=position,
            block_hashes=self._block_hashes(samples) if call else b"",
            frame_count=frame_count,
            anchor_keys=filed.anchor_keys if frame_count > POSTING_FRAMES else b"",
            channel_keys=filed.channel_keys,
        )
        # Two anchors may give the same key, and a bucket holds a query once.
        by_key = {filing.key: filing for filing in filed.filings}
        postings = [Posting(f.key, f.kind, info, f.features, f.sketch) for f in by_key.values()]
        if not filed.has_speech:
            reason = chunks.REASON if chunks.is_chunk(samples) else _NO_SPEECH
            unscorable = Fingerprint(
                query_id, position, "unscorable", postings, reason, dropped=dropped
            )
            return unscorable, samples
        return Fingerprint(query_id, position, "scored", postings, dropped=dropped), samples

    def warm_up(self) -> None:
        """Run the compiled loops once, so that no query waits for the compiler."""
        t = np.arange(RATE) / RATE
        buzz = 0.1 * np.sign(np.sin(2 * np.pi * (120 * t + 40 * t * t))) * (t < 0.5)
        self(Query(to_wav(buzz)), Position("warm-up"), 0)

    def _file(self, tenant: str, speaker: str, views: Views) -> _Filed:
        """The account's bucket gets every view, end to end. Each view has hash keys of its own."""
        analyses = [analyse(view) for view in views.all]
        speech = [analysis for analysis in analyses if analysis]
        filings = []
        if speaker:
            whole = concatenate([a.clip.part(0, _ACCOUNT_FRAMES // len(speech)) for a in speech])
            filings.append(
                _Filing(self._key(tenant, KeyKind.SPEAKER, speaker), KeyKind.SPEAKER, *whole)
            )
        anchor_keys, channel_keys = b"", []
        for view, analysis in zip(views.all, analyses, strict=True):
            if analysis is None:
                continue
            ad_lsh_filing, *anchored = self._hash_filings(tenant, analysis)
            filings += [ad_lsh_filing, *anchored]
            anchor_keys = b"".join(filing.key[:4] for filing in anchored)
            if any(view is party for party in views.parties):
                channel_keys.append(ChannelKeys(anchor_keys, self._loudest_hash(view)))
        parties = channel_keys if _are_different_speech(channel_keys) else channel_keys[:1]
        return _Filed(filings, bool(speech), anchor_keys, tuple(parties))

    def _hash_filings(self, tenant: str, analysis: Analysis) -> list[_Filing]:
        """Ad-LSH's, and then each anchor's in time order."""

        def filing(kind: KeyKind, value: object, frame: int) -> _Filing:
            piece = analysis.clip.cut(frame, POSTING_FRAMES)
            return _Filing(self._key(tenant, kind, value), kind, *piece)

        found, suffix = anchors.anchors(
            analysis.speech.energies, analysis.speech.level, self._matrices
        )
        middle = found[len(found) // 2].frame
        # Without the suffix, Ad-LSH puts most of the people who say one passphrase in one bucket.
        return [
            filing(KeyKind.AD_LSH, (ad_lsh(analysis.log_fbank), suffix), middle),
            *(
                filing(KeyKind.COARSE if a.coarse else KeyKind.FINE, (a.family, a.symbols), a.frame)
                for a in found
            ),
        ]

    def _file_as_published(self, tenant: str, samples: Samples) -> _Filed:
        log_fbank, telephone = fbank(samples)
        if not len(log_fbank) or harmonics.speech(telephone) is None:
            return _Filed([], has_speech=False)
        key = self._key(tenant, KeyKind.AD_LSH, ad_lsh(log_fbank))
        return _Filed(
            [_Filing(key, KeyKind.AD_LSH, log_fbank.astype("<f4").tobytes())], has_speech=True
        )

    def _key(self, tenant: str, kind: KeyKind, value: object) -> bytes:
        return hashing.digest(tenant, kind, value, salt=self._salt)

    def _loudest_hash(self, samples: Samples) -> int:
        """To 8 bits, because resampling rounds differently when the same audio begins elsewhere."""
        peak = int(np.abs(samples).argmax())
        around = samples[max(peak - _BLOCK_SAMPLES, 0) : peak + _BLOCK_SAMPLES]
        levels = np.trim_zeros(np.rint(around * 128).astype(np.int64))
        return hashing.number(levels.tobytes(), salt=self._salt)

    def _block_hashes(self, samples: Samples) -> bytes:
        """Two bytes for each whole quarter second."""
        return b"".join(
            hashlib.sha256(self._salt + samples[at - _BLOCK_SAMPLES : at].data).digest()[:2]
            for at in range(_BLOCK_SAMPLES, len(samples) + 1, _BLOCK_SAMPLES)
        )


def _are_different_speech(channels: list[ChannelKeys]) -> bool:
    """Two microphones on one talker give different samples, but many of the same keys."""
    keys = [set(np.frombuffer(channel.anchor_keys, "<u4").tolist()) for channel in channels]
    return any(len(a & b) <= min(len(a), len(b)) // 8 for a, b in itertools.combinations(keys, 2))
