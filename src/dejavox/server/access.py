"""The server's listen address, TLS and access control."""

import hashlib
import hmac
import ipaddress
import re
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

from dejavox.errors import DejavoxError
from dejavox.settings import Settings

DEFAULT_PORT = 8470
_TOKEN = re.compile(r"[!-~]{16,}")
_LISTEN = re.compile(r"(?:(\[[^]]+\]|[^:]*):)?([0-9]{1,5})")


class Refusal(Exception):
    """An HTTP error that ends a request before its record is read. The caller sees the message."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class ListenAddress(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None

    @classmethod
    def of(cls, settings: Settings) -> "ListenAddress":
        """Build the address from the settings. A host that is not loopback requires a token."""
        found = _LISTEN.fullmatch(settings.listen or str(DEFAULT_PORT))
        if not found or int(found[2]) > 65535:
            raise DejavoxError("listen must be PORT or HOST:PORT, with an IPv6 host in brackets.")
        host, token = (found[1] or "127.0.0.1").strip("[]"), settings.serve_token
        advice = "`openssl rand -hex 32` makes a good one."
        if token is None and not is_loopback(host):
            raise DejavoxError(
                f"Other machines could reach {host}, so a token is needed: set "
                f"DEJAVOX_SERVE_TOKEN or --serve-token-file. {advice}"
            )
        if token is not None and not _TOKEN.fullmatch(token):
            raise DejavoxError(
                f"serve_token must be 16 or more ASCII characters, with no space. {advice}"
            )
        return cls(host, int(found[2]), _tls(settings))


def is_loopback(host: str) -> bool:
    """Return whether the host is a loopback address or `localhost`.

    Names are not resolved, because what a name points to can change.
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_access(headers: Mapping[str, str], token: str | None) -> None:
    """Check that a request is authorised, or raise `Refusal`.

    With no token the server is on loopback, where any web page that is open on this machine could
    reach it too. A page on another site sends an `Origin` or `Sec-Fetch-Site`. One that has pointed
    its own name at 127.0.0.1, which is DNS rebinding, still sends that name as the `Host`.
    """
    if token:
        scheme, _, offered = headers.get("Authorization", "").partition(" ")
        is_right = hmac.compare_digest(_digest(offered.strip()), _digest(token))
        if not (is_right and scheme.lower() == "bearer"):
            raise Refusal(HTTPStatus.UNAUTHORIZED, "send the token as `Authorization: Bearer …`")
    elif "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none":
        raise Refusal(HTTPStatus.FORBIDDEN, "a server with no token does not answer web pages")
    elif not is_loopback(re.sub(r":[0-9]+$", "", headers.get("Host", "")).strip("[]")):
        raise Refusal(
            HTTPStatus.FORBIDDEN, "a server with no token answers only to localhost or its address"
        )


def _digest(token: str) -> bytes:
    """Hash a token to a fixed length, so that the time a comparison takes reveals nothing."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.serve_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        password = settings.serve_key_password or ""  # With none, OpenSSL would prompt.
        context.load_cert_chain(settings.serve_cert, settings.serve_key, password)
    except OSError as error:
        raise DejavoxError(
            f"Cannot load serve_cert and serve_key (with serve_key_password): {error}."
        ) from None
    return context
