"""Patches aiokafka 0.14 to report why a broker refused a bearer token.

Unpatched, it takes the refusal for a success, and then sees the connection close. RFC 7628 has the
client acknowledge the refusal, after which the broker gives its reason. Importing this module makes
every client in the process do so.
"""

from aiokafka.conn import OAuthAuthenticator

unpatched = OAuthAuthenticator.step


async def _step(self: OAuthAuthenticator, payload: bytes | None) -> tuple[bytes, bool] | None:
    # Apache Kafka answers a good token with nothing, and Amazon MSK with JSON that has no status.
    if payload and b'"status"' in payload:
        return b"\x01", True
    step: tuple[bytes, bool] | None = await unpatched(self, payload)
    return step


OAuthAuthenticator.step = _step
