"""The salted hashes that name buckets, so that nobody without the secret can aim at one."""

import hashlib

from dejavox.stages import hashing
from dejavox_schemas.internal import KeyKind


class Keys:
    def __init__(self, secret: bytes) -> None:
        self.salt = hashlib.blake2b(secret, person=b"dejavox salt").digest()

    def of_bucket(self, tenant: str, kind: KeyKind, value: object) -> bytes:
        return hashing.digest(tenant, kind, value, salt=self.salt)

    def of_result(self, query_id: str) -> bytes:
        """A result need not name a tenant, so the id alone makes this key."""
        return hashing.digest("result", query_id, salt=self.salt)
