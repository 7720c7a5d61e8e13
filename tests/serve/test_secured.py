"""A server with TLS, a token, a state folder and a mapping of its own."""

import ssl
from functools import partial

import pytest
import trustme

from dejavox.audio.wav import to_wav
from dejavox.errors import DejavoxError
from dejavox.server.access import ListenAddress
from dejavox.settings import Settings
from tests.serve.server import Server
from tests.support import wait_for
from tests.support.speech import probes, voice

TOKEN = "a-token-of-some-length"
SETTINGS = """
serve_token_file = "token"
serve_cert = "cert.pem"
serve_key = "key.pem"
state = "state"
secret = "a secret for the tests"
envelope = "cloudevents"
[fields]
speaker = "key"
[filter]
"ce.type" = "verify"
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secured"), trustme.CA()
    issued, client = authority.issue_cert("127.0.0.1"), ssl.create_default_context()
    authority.configure_trust(client)
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "token").write_text(TOKEN + "\n")
    (folder / "settings.toml").write_text(SETTINGS)
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    return partial(Server, elsewhere, "--config", folder / "settings.toml", tls=client, token=TOKEN)


@pytest.fixture(scope="module")
def server(start):
    with start() as server:
        yield server.ready()


def event(id, account="ann", type="verify"):
    attributes = {"ce-specversion": "1.0", "ce-id": id, "ce-type": type}
    return attributes | {"Content-Type": "audio/wav", "Dejavox-Key": account}


@pytest.mark.parametrize(
    "offered", [None, "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "é"]
)
def test_only_health_is_answered_without_the_token(server, offered):
    headers = {"Authorization": offered}
    reply = server.post(b"{}", headers)
    assert (reply.status, reply.json["verdict"]) == (401, "unchecked")
    paths = ("/metrics", "/openapi.json", "/healthz", "/readyz")
    assert [server.request("GET", p, None, headers).status for p in paths] == [401, 401, 200, 200]


def test_headers_stand_for_kafkas_under_any_host_name(server):
    answer = server.check(to_wav(voice(1)), event("call%201") | {"Host": "dejavox.example"})
    assert (answer["id"], answer["verdict"]) == ("call 1", "clear")


def test_a_filtered_record_is_not_clear(server):
    answer = server.check(to_wav(voice(2)), event("e", type="enrol"))
    assert (answer["verdict"], "filter" in answer["reason"]) == ("unchecked", True)


def test_history_outlasts_the_server_and_a_missed_deadline_and_closes_while_idle(server, start):
    """This comes last among those with a server, because it stops the first one."""
    first, second, third = map(to_wav, probes(voice(3, 8), 3))
    for n, audio in enumerate((first, second)):
        assert server.check(audio, event(f"p{n}", "bob"))["verdict"] == "clear"
    assert (server.stop(), server.alerts) == (0, [])
    with start("--deadline-ms", "1") as hasty:
        answer = hasty.ready().check(third, event("p2", "bob"))
        assert (answer["verdict"], "deadline" in answer["reason"]) == ("unchecked", True)
        (alert,) = wait_for(lambda: hasty.alerts, "the late query's alert")
        assert (alert["activity_name"], alert["count"]) == ("Create", 3)
        assert hasty.stop() == 0
    with start("--window", "1s") as idle:
        (closing,) = wait_for(lambda: idle.alerts, "the finding to close")
        assert closing["activity_name"] == "Close"


@pytest.mark.parametrize("listen", [None, "9000", ":9000", "localhost:9000", "[::1]:9000"])
def test_loopback_needs_no_token(listen):
    assert ListenAddress.of(Settings(listen=listen)).host in ("127.0.0.1", "localhost", "::1")


@pytest.mark.parametrize("listen", ["0.0.0.0:9000", "[::]:9000", "192.0.2.1:9000", "a.example:1"])
def test_any_other_address_does(listen):
    """Only the settings are judged here. Nothing is bound, and no name is looked up."""
    with pytest.raises(DejavoxError, match="a token is needed"):
        ListenAddress.of(Settings(listen=listen))
    assert ListenAddress.of(Settings(listen=listen, serve_token=TOKEN)).host in listen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"serve_token": "short"}, "16 or more"),
        ({"serve_token": ""}, "16 or more"),
        ({"listen": "99999"}, "listen must be"),
        ({"listen": "localhost"}, "listen must be"),
        ({"serve_cert": "missing.pem"}, "Cannot load serve_cert"),
        ({"serve_key": "key.pem"}, "serve_key needs serve_cert"),
    ],
)
def test_wrong_settings_are_explained(settings, message):
    with pytest.raises(DejavoxError, match=message):
        ListenAddress.of(Settings.parse(settings))
