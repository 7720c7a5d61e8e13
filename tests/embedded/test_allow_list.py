import os
from pathlib import Path

import numpy as np
import pytest

from dejavox import DejavoxError
from dejavox.audio import effects
from dejavox.audio.wav import to_wav
from dejavox.runtime.allowlist import AllowList
from dejavox_schemas.finding import Activity
from tests.support import embedded
from tests.support.speech import probes, voice

MONITOR = """
[[allow]]
name = "uptime"
reason = "The synthetic check"
expires = 2030-01-01
speaker = "monitor"
source = "10.1.0.0/24"
"""
GREETING = """
[[allow]]
name = "greeting"
reason = "Heard at the start of every call"
expires = 2030-01-01
audio = "greeting.wav"
"""
# Longer than what callers say after it, so it would never be learnt as a minor part.
PROMPT = voice(1, 2.5)


class Run(embedded.Run):
    """Two seconds pass before each query and each edit."""

    def __init__(self, folder, text):
        (folder / "greeting.wav").write_bytes(to_wav(PROMPT))
        self.path = folder / "allow.toml"
        self.path.write_text(text)
        super().__init__(allow=str(self.path))

    def __call__(self, x, **fields):
        return super().__call__(embedded.fingerprint(x, **fields), self.now_s + 2)

    def edit(self, text):
        self.path.write_text(text)
        self.tick(self.now_s + 2)


def behind(prompt, x, seed=0):
    return effects.noise(np.concatenate([prompt, x]), 40, np.random.default_rng(seed))


def test_a_monitor_is_spared_and_counted_but_only_from_its_own_source(tmp_path):
    run, copies = Run(tmp_path, MONITOR), probes(voice(2), 8)
    assert {
        run(x, speaker="monitor", source=f"10.1.0.7:{n}") for n, x in enumerate(copies[:5])
    } == {"clear"}
    assert run.engine.spared == {"uptime": 4}
    assert [run(x, speaker="monitor", source="10.2.0.7") for x in copies[5:]][-1] == "suspect"


def test_an_expired_entry_spares_nothing(tmp_path):
    run = Run(tmp_path, MONITOR.replace("2030", "2020"))
    assert [run(x, speaker="monitor", source="10.1.0.7") for x in probes(voice(2), 3)][
        -1
    ] == "suspect"


def test_an_edit_closes_the_findings_that_it_explains_and_no_others(tmp_path):
    run = Run(tmp_path, "")
    for n in range(3):
        run(probes(voice(2), 3)[n], speaker="monitor", source="10.1.0.7")
        run(behind(PROMPT, voice(10 + n, 1.2), n), speaker=f"caller-{n}")
        run(probes(voice(3), 3)[n], speaker="victim", source="10.1.0.7")
    monitor, prompt, _ = run.alerts
    run.edit(MONITOR + GREETING)
    closed = {a.uid: a.reason for a in run.alerts if a.activity is Activity.CLOSE}
    assert closed.keys() == {monitor.uid, prompt.uid}
    assert "entry uptime" in closed[monitor.uid]
    assert "entry greeting" in closed[prompt.uid]


@pytest.mark.parametrize(
    "prompt", [PROMPT, PROMPT[:16_000], np.tile(PROMPT, 2)], ids=["whole", "part", "twice"]
)
@pytest.mark.parametrize("accounts", [1, 9])
def test_an_allowed_prompt_hides_no_attack(tmp_path, prompt, accounts):
    run = Run(tmp_path, GREETING)
    assert {run(behind(prompt, voice(10 + n), n), speaker=f"c{n % 2}") for n in range(8)} == {
        "clear"
    }
    assert not run.alerts
    attack = [behind(prompt, voice(4), n) for n in range(4)]
    assert [run(x, speaker=f"v{n % accounts}") for n, x in enumerate(attack)][-1] == "suspect"


def test_a_bad_edit_leaves_the_list_in_force(tmp_path, caplog):
    run = Run(tmp_path, MONITOR)
    run.edit("[[allow")
    assert "unchanged" in caplog.text
    assert {run(x, speaker="monitor", source="10.1.0.7") for x in probes(voice(2), 3)} == {"clear"}


WRONG_AUDIO = {
    "missing.wav": "cannot be read (No such file",
    ".": "must be an ordinary file",
    "pipe": "must be an ordinary file",
    "loop": "cannot be read (Too many levels",
    "greeting.wav/inside": "cannot be read (Not a directory",
    "locked/a.wav": "cannot be read (Permission denied",
    "a" * 300: "cannot be read (File name too long",
    "a\\u0000b": "has a character that no path may hold",
    "allow.toml": "cannot be used",
}


@pytest.mark.parametrize("audio", WRONG_AUDIO, ids=lambda audio: audio[:20])
def test_an_audio_path_that_cannot_be_read_stops_nothing(tmp_path, caplog, monkeypatch, audio):
    def stat(path, real=Path.stat, **options):
        """The tests may run as root, to whom no folder is closed."""
        if "locked" in path.parts:
            raise PermissionError(13, "Permission denied")
        return real(path, **options)

    monkeypatch.setattr(Path, "stat", stat)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    run = Run(tmp_path, MONITOR)
    run.edit(MONITOR + GREETING.replace("greeting.wav", audio))
    assert {run(x, speaker="monitor", source="10.1.0.7") for x in probes(voice(2), 3)} == {"clear"}
    (message,) = caplog.messages
    assert "entry 2 ('greeting'): audio" in message
    assert WRONG_AUDIO[audio] in message


def test_the_list_is_read_again_when_its_missing_audio_arrives(tmp_path):
    path = tmp_path / "allow.toml"
    path.write_text("")
    allowed = AllowList(str(path))
    for edit in (path.unlink, path.mkdir, path.rmdir, lambda: path.write_text(GREETING)):
        edit()
        allowed.refresh()
        assert allowed.entries == ()
    (tmp_path / "greeting.wav").write_bytes(to_wav(PROMPT))
    allowed.refresh()
    assert [entry.name for entry in allowed.entries] == ["greeting"]


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_as_people_save_it(tmp_path, newline):
    clean, saved = tmp_path / "a.toml", tmp_path / "b.toml"
    clean.write_text(MONITOR)
    text = MONITOR.replace("2030-01-01", '"1 Jan 2030"').replace("speaker", "Speaker")
    saved.write_bytes(text.replace("\n", newline).encode("utf-8-sig"))
    assert AllowList(os.fspath(saved)).entries == AllowList(os.fspath(clean)).entries


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MONITOR.replace("reason", "reasn"), "Did you mean 'reason'"),
        (MONITOR.replace("expires = 2030-01-01", ""), "expires"),
        (MONITOR.replace("2030-01-01", '"01/02/2030"'), "ambiguous"),
        (MONITOR.replace('source = "10.1.0.0/24"', ""), "both a speaker and a source"),
        (GREETING, "greeting.wav"),
        (MONITOR.replace("uptime", "up time"), r"entry 1 \('up time'\): name must be 1 to 64"),
        (MONITOR + MONITOR.replace('name = "uptime"', ""), "entry 2: name must be"),
        (MONITOR.replace('"The synthetic check"', '""'), "'uptime'.*reason must be given"),
        (MONITOR.replace('"monitor"', '["a", "b"]'), "'uptime'.*speaker must be one value"),
        (MONITOR.replace("2030-01-01", "10:00:00"), "'uptime'.*expires must be a date"),
        (MONITOR.replace("[[allow]]", "[allow]"), r"Begin each with \[\[allow\]\]"),
        pytest.param("a = " + "[" * 5_000, "not valid TOML", id="deep"),
    ],
)
def test_a_wrong_entry_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "allow.toml").write_text(text)
    with pytest.raises(DejavoxError, match=cause):
        AllowList(str(tmp_path / "allow.toml"))


def test_hold_music_longer_than_any_query(tmp_path):
    music = np.concatenate([voice([7, n], 20) for n in range(10)])
    (tmp_path / "music.wav").write_bytes(to_wav(music))
    run = Run(tmp_path, GREETING.replace("greeting.wav", "music.wav"))
    calls = [behind(music[3_000_000 + 999 * n :][:64_000], voice(10 + n, 1), n) for n in range(5)]
    assert {run(x, speaker=f"c{n}") for n, x in enumerate(calls)} == {"clear"}
    assert run.engine.spared["greeting"]
