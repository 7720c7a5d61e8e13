"""Stage 1: a query becomes postings, one for each bucket that it belongs in. Audio ends here."""

import hashlib
from typing import NamedTuple

import numpy as np

from dejavox import limits
from dejavox.audio import RATE, Samples
from dejavox.audio.decode import decode_views
from dejavox.audio.wav import to_wav
from dejavox.errors import Rejected
from dejavox.features import anchors, harmonics, signature
from dejavox.features.adlsh import ad_lsh
from dejavox.features.fbank import Frames, fbank
from dejavox.ingest import chunks
from dejavox.ingest.fields import check_fields
from dejavox.ingest.times import epoch_ms
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox_schemas.internal import Fingerprint, KeyKind, Position, Posting, QueryInfo
from dejavox_schemas.public import Query

# A hash key's posting holds 4 s around its anchor, so cost grows in step with a clip's length.
POSTING_FRAMES = 128
_BLOCK_SAMPLES = RATE // 4
_NO_SPEECH = "silence, a steady tone or noise, or too little speech"


class _Analysis(NamedTuple):
    """One clip's filter banks. A view is a mono signal that the verifier may hear."""

    log_fbank: Frames
    """The paper's FBANK, of the loudest view."""
    speech: list[Frames]
    """The floored telephone-band energies of each view that holds speech."""
    frame_count: int


class _Filing(NamedTuple):
    """A posting that has yet to be given its query."""

    key: bytes
    kind: KeyKind
    features: bytes


class Fingerprinter:
    def __init__(self, rules: Rules, secret: bytes) -> None:
        self._rules = rules
        self._salt = hashlib.blake2b(secret, person=b"dejavox salt").digest()
        self._matrices = anchors.projections(secret)

    def __call__(self, query: Query, position: Position, received_ms: int) -> Fingerprint:
        """`received_ms` stands in for a missing time, and bounds one that is in the future."""
        return self.with_samples(query, position, received_ms)[0]

    def with_samples(
        self, query: Query, position: Position, received_ms: int
    ) -> tuple[Fingerprint, Samples | None]:
        """The fingerprint and, unless the query is rejected, its samples for the one-shot check."""
        query_id = query.id or str(position)
        try:
            check_fields(query)
            time_ms = received_ms if query.time is None else min(epoch_ms(query.time), received_ms)
            views = decode_views(query, self._rules.channel)
        except Rejected as error:
            short_id = str(query_id)[: limits.MAX_ID_CHARS]
            return Fingerprint(short_id, position, "rejected", reason=str(error)), None

        samples, analysis = views[-1], _analyse(views)
        tenant, speaker, call = query.tenant or "", query.speaker or "", query.call or ""
        filings = self._filings(tenant, speaker, analysis)
        anchored = [f.key for f in filings if f.kind in (KeyKind.COARSE, KeyKind.FINE)]
        is_long = analysis.frame_count > POSTING_FRAMES

        view_hashes = (hashlib.sha256(view.data).digest() for view in views)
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
            frame_count=analysis.frame_count,
            anchor_keys=b"".join(key[:4] for key in anchored) if is_long else b"",
        )
        # Two anchors may give the same key, and a bucket holds a query once.
        postings = list({f.key: Posting(f.key, f.kind, info, f.features) for f in filings}.values())
        if not analysis.speech:
            reason = chunks.REASON if chunks.is_chunk(samples) else _NO_SPEECH
            return Fingerprint(query_id, position, "unscorable", postings, reason), samples
        return Fingerprint(query_id, position, "scored", postings), samples

    def warm_up(self) -> None:
        """Run the compiled loops once, so that no query waits for the compiler."""
        t = np.arange(RATE) / RATE
        buzz = 0.1 * np.sign(np.sin(2 * np.pi * (120 * t + 40 * t * t))) * (t < 0.5)
        self(Query(to_wav(buzz)), Position("warm-up"), 0)

    def _filings(self, tenant: str, speaker: str, analysis: _Analysis) -> list[_Filing]:
        """Every key that the clip is filed under, with the features that go in that bucket."""

        def filing(kind: KeyKind, value: object, features: bytes) -> _Filing:
            return _Filing(hashing.digest(tenant, kind, value, salt=self._salt), kind, features)

        log_fbank, speech, _ = analysis
        if self._rules.profile == "paper":
            if not speech:
                return []
            return [filing(KeyKind.AD_LSH, ad_lsh(log_fbank), log_fbank.astype("<f4").tobytes())]

        whole = b"".join(map(signature.signature, speech))
        filings = [filing(KeyKind.SPEAKER, speaker, whole)] if speaker else []
        if not speech:
            return filings
        # Each view has its own anchors, or a strong view would leave a faint one with none.
        found: list[anchors.Anchor] = []
        for n, view in enumerate(speech):
            own, suffix = anchors.anchors(view, self._matrices, first_frame=n * len(view))
            found += own
        # Without the suffix, Ad-LSH puts most of the people who say one passphrase in one bucket.
        middle = signature.cut(whole, found[len(found) // 2].frame, POSTING_FRAMES)
        filings.append(filing(KeyKind.AD_LSH, (ad_lsh(log_fbank), suffix), middle))
        return filings + [
            filing(
                KeyKind.COARSE if anchor.coarse else KeyKind.FINE,
                (anchor.family, anchor.symbols),
                signature.cut(whole, anchor.frame, POSTING_FRAMES),
            )
            for anchor in found
        ]

    def _block_hashes(self, samples: Samples) -> bytes:
        """Two bytes for each whole quarter second."""
        return b"".join(
            hashlib.sha256(self._salt + samples[at - _BLOCK_SAMPLES : at].data).digest()[:2]
            for at in range(_BLOCK_SAMPLES, len(samples) + 1, _BLOCK_SAMPLES)
        )


def _analyse(views: list[Samples]) -> _Analysis:
    speech = []
    for samples in views:
        log_fbank, telephone = fbank(samples)
        if len(log_fbank) and (found := harmonics.speech(telephone)) is not None:
            speech.append(found)
    return _Analysis(log_fbank, speech, len(telephone))
