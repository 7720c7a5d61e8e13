"""Every TLS client accepts an authority that Python 3.13 would refuse, and still verifies."""

import asyncio
import ssl
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from dejavox import DejavoxError
from dejavox.oneshot.service import Service
from dejavox.settings import Settings
from dejavox_streams.client import connection, tokens
from tests.integration.authority import write_certificates
from tests.integration.readings import reading
from tests.integration.registry import Registry
from tests.support.servers import serving, use_dummy_aws_credentials

ANSWER = b'{"access_token": "t", "model": "m", "results": []}'


@pytest.fixture(autouse=True)
def as_strict_as_python_3_13(monkeypatch):
    create = ssl.create_default_context

    def strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)
    use_dummy_aws_credentials(monkeypatch)


def handshake(url, context):
    async def connect():
        _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port, ssl=context)
        writer.close()

    asyncio.run(connect())


def kafka(url, ca, tls, monkeypatch):
    handshake(url, connection.client_options(Settings(tls_ca=ca))["ssl_context"])


def oauth(url, ca, tls, monkeypatch):
    client = {"sasl": "oauth", "sasl_user": "a", "sasl_password": "b"}
    assert asyncio.run(tokens.Tokens(Settings(oauth_url=url, oauth_ca=ca, **client)).token()) == "t"


def scoring_service(url, ca, tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", ca)
    assert Service(url).score([]) == []


def store(url, ca, tls, monkeypatch):
    settings = {"audio_prefixes": "s3://calls", "s3_endpoint": url, "s3_ca": ca}
    assert reading({"audio": "s3://calls/a"}, **settings).query.audio == ANSWER


def registry(url, ca, tls, monkeypatch):
    schema = {"type": "record", "name": "Query", "fields": [{"name": "audio", "type": "bytes"}]}
    with closing(Registry(tls)) as server:
        value = server.encode(schema, {"audio": b"abc"})
        assert reading(value, registry_ca=ca, **server.settings).query.audio == b"abc"


CLIENTS = [kafka, oauth, scoring_service, store, registry]


def test_python_alone_refuses_the_authority(tmp_path):
    with serving(None, write_certificates(tmp_path)) as url, pytest.raises(ssl.SSLError):
        handshake(url, ssl.create_default_context(cafile=tmp_path / "ca.pem"))


def answer(request):
    request.rfile.read(int(request.headers.get("Content-Length", 0)))
    request.reply(200, ANSWER)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_accepts_the_authority(client, tmp_path, monkeypatch):
    tls = write_certificates(tmp_path)
    with serving(answer, tls) as url:
        client(url, str(tmp_path / "ca.pem"), tls, monkeypatch)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("fault", ["another host", "another authority"])
def test_a_client_still_verifies(client, fault, tmp_path, monkeypatch):
    tls = write_certificates(tmp_path, "127.0.0.2" if fault == "another host" else "127.0.0.1")
    if fault == "another authority":
        write_certificates(tmp_path)
    refusals = (ssl.SSLError, DejavoxError, tokens.TokenRefused)
    with serving(answer, tls) as url, pytest.raises(refusals, match=r"(?i)ssl|certificate"):
        client(url, str(tmp_path / "ca.pem"), tls, monkeypatch)
