"""Hashes of several fields, which no shifting of bytes between fields can make collide."""

import hashlib

import msgspec

from dejavox.state.store import GROUP_BYTES


def digest(*fields: object, salt: bytes = b"", size: int = GROUP_BYTES) -> bytes:
    return hashlib.blake2b(msgspec.msgpack.encode(fields), key=salt, digest_size=size).digest()


def number(*fields: object, salt: bytes = b"") -> int:
    """64 bits."""
    return int.from_bytes(digest(*fields, salt=salt, size=8))
