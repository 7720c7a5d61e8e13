"""Stage 1: a query becomes postings, one for each bucket that it belongs in. Audio ends here."""

import hashlib

import numpy as np

from dejavox import limits
from dejavox.audio import RATE, Samples
from dejavox.audio.decode import decode_views
from dejavox.audio.wav import to_wav
from dejavox.detect import anchors, harmonics, hashing, signature
from dejavox.detect.adlsh import ad_lsh
from dejavox.detect.fbank import Frames, fbank
from dejavox.detect.rules import Rules
from dejavox.errors import Rejected
from dejavox.ingest import chunks
from dejavox.ingest.fields import check_fields
from dejavox.ingest.times import epoch_ms
from dejavox_schemas.internal import Fingerprint, KeyKind, Position, Posting, Sighting
from dejavox_schemas.public import Query

# A hash key's posting holds 4 s around its anchor, so cost grows in step with a clip's length.
PIECE_FRAMES = 128
_BLOCK_SAMPLES = RATE // 4
_NO_SPEECH = "silence, a steady tone or noise, or too little speech"


class Fingerprinter:
    def __init__(self, rules: Rules, secret: bytes) -> None:
        self._rules = rules
        self._salt = hashlib.blake2b(secret, person=b"dejavox salt").digest()
        self._matrices = anchors.projections(secret)

    def __call__(self, query: Query, position: Position, received_ms: int) -> Fingerprint:
        """`received_ms` stands in for a missing time, and bounds one that is in the future."""
        return self.examine(query, position, received_ms)[0]

    def examine(
        self, query: Query, position: Position, received_ms: int
    ) -> tuple[Fingerprint, Samples | None]:
        """The fingerprint and, unless the query is rejected, its samples for FraudWhistler."""
        query_id = query.id or str(position)
        try:
            check_fields(query)
            time_ms = received_ms if query.time is None else min(epoch_ms(query.time), received_ms)
            views = decode_views(query, self._rules.channel)
        except Rejected as error:
            return Fingerprint(
                str(query_id)[: limits.MAX_ID_CHARS], "rejected", [], str(error)
            ), None

        samples, log_fbank, speech, length = _features(views)
        tenant, speaker, call = query.tenant or "", query.speaker or "", query.call or ""
        filings, anchor_keys = self._file(tenant, speaker, log_fbank, speech)

        audio = hashing.number(*(hashlib.sha256(v.data).digest() for v in views), salt=self._salt)
        member = hashing.number(tenant, speaker, query_id, audio, salt=self._salt)
        # Unchanged audio from one speaker or call is one take, until `retries` finds a replay.
        retriable = self._rules.profile == "default" and (speaker or call)
        sighting = Sighting(
            member=member,
            take=hashing.number(tenant, speaker or call, audio) if retriable else member,
            digest=audio,
            time_ms=time_ms,
            id=query_id,
            tenant=tenant,
            speaker=speaker,
            source=query.source or "",
            call=call,
            accepted=query.accepted,
            position=position,
            blocks=self._blocks(samples) if call else b"",
            length=length,
            anchors=anchor_keys if length > PIECE_FRAMES else b"",
        )
        postings = [Posting(key, kind, sighting, frames) for key, (kind, frames) in filings.items()]
        if not speech:
            reason = chunks.REASON if chunks.is_chunk(samples) else _NO_SPEECH
            return Fingerprint(query_id, "unscorable", postings, reason), samples
        return Fingerprint(query_id, "scored", postings), samples

    def warm_up(self) -> None:
        """Run the compiled loops once, so that no query waits for the compiler."""
        t = np.arange(RATE) / RATE
        buzz = 0.1 * np.sign(np.sin(2 * np.pi * (120 * t + 40 * t * t))) * (t < 0.5)
        self(Query(to_wav(buzz)), Position("warm-up"), 0)

    def _file(
        self, tenant: str, speaker: str, log_fbank: Frames, speech: list[Frames]
    ) -> tuple[dict[bytes, tuple[KeyKind, bytes]], bytes]:
        """The frames to file under each key, and a short form of the anchored keys."""
        filings: dict[bytes, tuple[KeyKind, bytes]] = {}

        def file(kind: KeyKind, value: object, frames: bytes) -> bytes:
            key = hashing.digest(tenant, kind, value, salt=self._salt)
            filings[key] = (kind, frames)
            return key

        if self._rules.profile == "paper":
            if speech:
                file(KeyKind.AD_LSH, ad_lsh(log_fbank), log_fbank.astype("<f4").tobytes())
            return filings, b""

        whole = b"".join(map(signature.signature, speech))
        if speaker:
            file(KeyKind.SPEAKER, speaker, whole)
        if not speech:
            return filings, b""
        # Each view has its own anchors, or a strong one would leave a faint one with none.
        found: list[anchors.Anchor] = []
        for n, view in enumerate(speech):
            own, suffix = anchors.anchors(view, self._matrices, first_frame=n * len(view))
            found += own
        # On its own, Ad-LSH puts most of the people who say one passphrase in one bucket.
        middle = found[len(found) // 2].frame
        file(
            KeyKind.AD_LSH, (ad_lsh(log_fbank), suffix), signature.cut(whole, middle, PIECE_FRAMES)
        )
        keys = [
            file(
                KeyKind.COARSE if anchor.coarse else KeyKind.FINE,
                (anchor.family, anchor.symbols),
                signature.cut(whole, anchor.frame, PIECE_FRAMES),
            )
            for anchor in found
        ]
        return filings, b"".join(key[:4] for key in keys)

    def _blocks(self, samples: Samples) -> bytes:
        """Two bytes for each whole quarter second."""
        return b"".join(
            hashlib.sha256(self._salt + samples[at - _BLOCK_SAMPLES : at].data).digest()[:2]
            for at in range(_BLOCK_SAMPLES, len(samples) + 1, _BLOCK_SAMPLES)
        )


def _features(views: list[Samples]) -> tuple[Samples, Frames, list[Frames], int]:
    """The last view and its log FBANK, the speech of each view that has any, and one's length."""
    speech = []
    for samples in views:
        log_fbank, telephone = fbank(samples)
        if len(log_fbank) and (found := harmonics.speech(telephone)) is not None:
            speech.append(found)
    return samples, log_fbank, speech, len(telephone)
