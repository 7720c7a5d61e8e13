"""The facts that stored fingerprints depend on. State is opened only by a run that shares them."""

import hashlib
import secrets

import msgspec
from msgspec import Struct

from dejavox.errors import DejavoxError
from dejavox.settings import Settings
from dejavox_schemas.internal import FORMAT


class Deployment(Struct, frozen=True, kw_only=True):
    format: int
    history: str
    """Random. Tells this history from any other that has the same settings."""
    profile: str
    channel: int | None
    partitions: int
    campaign_partitions: int
    secret_digest: str
    made_secret: str | None
    """Kept only when the user supplied none."""

    @classmethod
    def new(
        cls, settings: Settings, partitions: int = 1, campaign_partitions: int = 1
    ) -> "Deployment":
        history, secret = secrets.token_hex(8), settings.secret or secrets.token_urlsafe(32)
        return cls(
            format=FORMAT,
            history=history,
            profile=settings.profile,
            channel=settings.channel,
            partitions=partitions,
            campaign_partitions=campaign_partitions,
            secret_digest=_digest(secret, history),
            made_secret=None if settings.secret else secret,
        )

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Deployment":
        try:
            version = msgspec.json.decode(data, type=_Versioned).format
            if version > FORMAT:
                raise DejavoxError(
                    f"{where} has state of format {version}, from a later release. This one reads "
                    f"format {FORMAT}: upgrade Dejavox."
                )
            return msgspec.json.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise DejavoxError(f"{where} does not hold Dejavox's state: {error}.") from None

    def __repr__(self) -> str:
        return f"Deployment(history={self.history!r}, ...)"

    def migrated(self) -> "Deployment":
        """Format 2 adds fields at the ends of rows, so only the number has to change.

        Rows of format 1 read as having no sketch, and match by their signatures until they expire.
        """
        return msgspec.structs.replace(self, format=FORMAT)

    def without_secret(self) -> "Deployment":
        return msgspec.structs.replace(self, made_secret=None)

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    def secret_for(self, settings: Settings, where: str, start_afresh: str) -> bytes:
        """The secret to use, if `settings` would make fingerprints that meet the stored ones."""
        secret = settings.secret or self.made_secret
        differences = [
            f"{name} is {getattr(settings, name) or 'unset'} but was {was or 'unset'}"
            for name, was in (("profile", self.profile), ("channel", self.channel))
            if getattr(settings, name) != was
        ]
        if secret is None:
            differences.append("it was made with a secret, and DEJAVOX_SECRET is not set")
        elif _digest(secret, self.history) != self.secret_digest:
            differences.append("the secret is not the one that it was made with")
        if differences or secret is None:
            raise DejavoxError(
                f"The history in {where} would not match new queries: {'; '.join(differences)}. "
                f"Restore the earlier settings or, to begin a fresh history, {start_afresh}."
            )
        return secret.encode()


class _Versioned(Struct):
    format: int


def _digest(secret: str, history: str) -> str:
    """Slow to compute, since the secret may be a password."""
    return hashlib.scrypt(secret.encode(), salt=history.encode(), n=2**13, r=8, p=1).hex()[:32]
