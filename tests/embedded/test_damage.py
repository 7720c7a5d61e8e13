"""A damaged folder is an error that says what to do, and never a history with a hole in it."""

import pytest

from dejavox import DejavoxError, Detector
from dejavox.state.rocks import Damaged, RocksStore
from tests.support.speech import probes, query, voice

GROUP = bytes(12)
COPIES = probes(voice(1), 3)


def scribble(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 64] = bytes(range(64))
    path.write_bytes(data)


DAMAGE = {
    "a table file is changed": lambda rows: scribble(next(rows.glob("*.sst"))),
    "a table file is missing": lambda rows: next(rows.glob("*.sst")).unlink(),
    "CURRENT is missing": lambda rows: (rows / "CURRENT").unlink(),
    "the manifest is changed": lambda rows: scribble(next(rows.glob("MANIFEST-*"))),
    "deployment.json is missing": lambda rows: (rows.parent / "deployment.json").unlink(),
    "deployment.json is empty": lambda rows: (rows.parent / "deployment.json").write_text(""),
}


@pytest.fixture
def state(tmp_path):
    with Detector(state=tmp_path) as detector:
        for x in COPIES[:2]:
            detector.check(query(x, speaker="v"))
    return tmp_path


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_an_error_that_says_what_to_do(state, damage):
    DAMAGE[damage](state / "rows")
    with (
        pytest.raises(DejavoxError, match=r"backup.*fresh history"),
        Detector(state=state) as again,
    ):
        again.check(query(COPIES[2], speaker="v"))


def test_an_emptied_rocksdict_config_changes_nothing(state):
    (state / "rows" / "rocksdict-config.json").write_text("")
    with Detector(state=state) as detector:
        assert detector.check(query(COPIES[2], speaker="v")).verdict == "suspect"


def test_a_scan_of_a_group_does_not_end_in_silence_at_a_damaged_block(tmp_path):
    store = RocksStore(tmp_path)
    store.apply([(GROUP + b"%03d" % n, bytes(500)) for n in range(600)], 0)
    store.close()
    scribble(next(tmp_path.glob("*.sst")))
    store = RocksStore(tmp_path)
    with pytest.raises(Damaged):
        store.rows(GROUP)


def test_a_new_folder_refuses_a_short_secret(tmp_path):
    with pytest.raises(DejavoxError, match="12 characters or more"):
        Detector(state=tmp_path, secret="hunter2")
