"""Authenticated encryption of everything that is stored, on disk or in a private topic.

It is AES-SIV (RFC 5297), which needs no nonce and adds 16 bytes. Each piece is sealed together with
its *context*, which says where it belongs, so a piece that is moved elsewhere does not open.
"""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV


class NotAuthentic(ValueError):
    """The data was not sealed with this key and this context, or has been changed since."""


class Seal:
    def __init__(self, secret: bytes, history: str) -> None:
        """Derive the key with scrypt, which is slow on purpose: the secret may be a password."""
        salt = f"dejavox seal {history}".encode()
        self._cipher = AESSIV(hashlib.scrypt(secret, salt=salt, n=2**14, r=8, p=1, dklen=64))

    def seal(self, data: bytes, context: bytes) -> bytes:
        return self._cipher.encrypt(data, [context])

    def open(self, sealed: bytes, context: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed, [context])
        except InvalidTag:
            raise NotAuthentic from None
