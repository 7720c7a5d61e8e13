"""Bearer tokens for SASL: from an OAuth server, or signed with AWS credentials for Amazon MSK.

A broker closes a connection whose token has run out. The client then connects again, and asks here.
"""

import asyncio
import time
from typing import NamedTuple
from urllib.parse import quote_plus

import aiohttp
import msgspec
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError, KafkaError

from dejavox import tls
from dejavox.errors import DejavoxError, needs_extra
from dejavox.settings import Settings

_TIMEOUT_S = 10
_REFUSALS = (400, 401, 403)


class TokenRefused(KafkaError):  # type: ignore[misc]
    """No token was obtained, because the settings are wrong.

    This and `TokenUnavailable` subclass aiokafka's errors, which its clients can survive.
    """


class TokenUnavailable(KafkaConnectionError):  # type: ignore[misc]
    """No token was obtained, for a reason that may be temporary."""


class _Token(NamedTuple):
    text: str
    renew_at: float
    expires_at: float


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float = 60


# A process has several clients, in several threads, and one token serves them all.
_latest: dict[tuple[object, ...], _Token] = {}


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, settings: Settings) -> None:
        self._settings, self._is_aws = settings, settings.sasl == "aws-msk-iam"
        if self._is_aws:
            with needs_extra("aws"):
                from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

            self._sign = MSKAuthTokenProvider.generate_auth_token
        else:
            try:
                self._tls = tls.trusting(settings.oauth_ca)
            except OSError as error:
                raise DejavoxError(f"Cannot load oauth_ca: {error}.") from None

    async def token(self) -> str:
        """Return a bearer token.

        A token is renewed halfway through its life. If renewal is unavailable, it is used until it
        expires.
        """
        s, now = self._settings, time.time()
        key = (s.sasl, s.aws_region, s.oauth_url, s.oauth_scope, s.sasl_user, s.sasl_password)
        latest = _latest.get(key)
        if latest is None or now >= latest.renew_at:
            try:
                text, life_s = await (self._from_aws() if self._is_aws else self._from_oauth())
                latest = _latest[key] = _Token(text, now + life_s / 2, now + life_s)
            except TokenUnavailable:
                if latest is None or time.time() >= latest.expires_at:
                    raise
        return latest.text

    def extensions(self) -> dict[str, str]:
        return self._settings.oauth_extensions

    async def _from_oauth(self) -> tuple[str, float]:
        """Fetch a token and its lifetime in seconds, by RFC 6749's client credentials grant."""
        settings = self._settings
        assert settings.oauth_url
        client = (quote_plus(part or "") for part in (settings.sasl_user, settings.sasl_password))
        form = {"grant_type": "client_credentials"}
        form |= {"scope": settings.oauth_scope} if settings.oauth_scope else {}
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session,
                session.post(
                    settings.oauth_url,
                    data=form,
                    headers={"Authorization": aiohttp.encode_basic_auth(*client)},
                    ssl=self._tls,
                    allow_redirects=False,
                ) as response,
            ):
                if response.status in _REFUSALS:
                    raise TokenRefused(
                        f"The OAuth server refused sasl_user, sasl_password or oauth_scope, with "
                        f"status {response.status}."
                    )
                if response.status != 200:
                    raise TokenUnavailable(f"oauth_url answered with status {response.status}.")
                grant = msgspec.json.decode(await response.read(), type=_Grant, strict=False)
        except aiohttp.ClientConnectorCertificateError:
            raise TokenRefused(
                "The OAuth server's certificate is not trusted. Check oauth_ca."
            ) from None
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise TokenUnavailable(f"oauth_url gave no token ({type(error).__name__}).") from None
        return grant.access_token, grant.expires_in

    async def _from_aws(self) -> tuple[str, float]:
        try:
            text, expires_ms = await asyncio.to_thread(self._sign, self._settings.aws_region)
        except Exception as error:  # With no credentials, the signer raises AttributeError.
            raise TokenUnavailable(
                f"No AWS credentials could be had to sign in with ({type(error).__name__})."
            ) from None
        return text, expires_ms / 1000 - time.time()
