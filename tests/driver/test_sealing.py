"""Nothing private lies in clear, and nothing that was not sealed for its place is believed."""

import pytest
from faust.types import TP

from dejavox.runtime.changelog import Fenced
from dejavox.runtime.topology import Place, Stream
from dejavox.state import hashing
from dejavox.state.seal import NotAuthentic
from tests.driver.driver import QUERIES, STATEFUL, Driver, changelog_of, fingerprint_of
from tests.driver.outcome import CREATE, activities
from tests.support.speech import T0, probes, record, voice

SENDER = {"speaker": "account-77", "source": "+15550100", "call": "call-4711"}
ATTACK = [record(x, f"query-{n}", time=T0, **SENDER) for n, x in enumerate(probes(voice(1), 5))]
CAMPAIGNS = TP(Stream.MATCHES, hashing.number("") % 2)


def test_no_sender_and_no_fingerprint_is_in_clear_on_disk_or_in_a_private_topic(tmp_path):
    driver = Driver(folder=tmp_path / "state")
    driver.send([*ATTACK, record(b"not audio", time=T0, **SENDER)])
    driver.settle()
    driver.stop()
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    public = (QUERIES, Stream.ALERTS, Stream.FLAGGED)
    stored += [
        v for tp, log in driver.broker.logs.items() if tp.topic not in public for v, _ in log
    ]
    features = b"".join(fingerprint_of(ATTACK[0]).posting.views[0])
    pieces = [features[at : at + 20] for at in range(0, len(features), 100)]
    marks = [*(text.encode() for text in SENDER.values()), b"query-"]
    marks += [hashing.digest("", "account-77"), *(p for p in pieces if len(set(p)) > 12)]
    assert len(marks) > 10
    assert [mark for mark in marks if any(mark in data for data in stored)] == []


def test_a_parcel_opens_only_unchanged_and_in_its_own_place():
    wire, place = Driver().wire, Place(Stream.MATCHES, 0)
    sealed = wire.tick(place).value
    assert wire.open(place, 0, sealed, 0).messages
    changed = sealed[:-1] + bytes([sealed[-1] ^ 1])
    for where, value in ((place, changed), (place, b""), (Place(Stream.MATCHES, 1), sealed)):
        with pytest.raises(NotAuthentic):
            wire.open(where, 0, value, 0)


def test_forged_and_repeated_changelog_records_are_counted_and_change_nothing():
    driver = Driver()
    for value in ATTACK[:4]:
        driver.send([value])
        driver.settle()
    log = driver.broker.logs[changelog_of(CAMPAIGNS)]
    (before_it_opened, at), *_ = log
    log += [(before_it_opened, at), (len(log).to_bytes(8) + before_it_opened[8:], at), (b"x", at)]
    driver.crash(lose_disk=True)
    assert (driver.passed_over["fenced"], driver.passed_over["unauthentic"]) == (1, 2)
    driver.send(ATTACK[4:])
    driver.settle()
    assert activities(driver.read(Stream.ALERTS)) == [[CREATE]]
    assert driver.read(Stream.FLAGGED)[-1]["count"] == 5


def test_a_worker_that_freezes_past_its_check_cannot_write_over_its_successor():
    driver = Driver()
    driver.send(ATTACK[:2])
    for _ in range(4):
        for tp in driver._unread():
            driver.consume(tp, 99)
        driver.broker.deliver_all()
    late = {tp: log.records_to_write() for tp, log in driver.changelogs.items()}
    assert late[changelog_of(CAMPAIGNS)]

    driver.crash(lose_disk=True)
    driver.send(ATTACK[2:4])
    driver.settle()
    for tp, values in late.items():
        driver.broker.logs[tp] += [(value, driver.now_ms) for value in values]

    # The successor finds that its own write was displaced, and starts again.
    driver.send(ATTACK[4:])
    with pytest.raises(Fenced):
        driver.settle()
    driver.crash(lose_disk=True)
    driver.settle()
    assert driver.passed_over["fenced"] >= len([tp for tp in STATEFUL if late[changelog_of(tp)]])
    assert activities(driver.read(Stream.ALERTS)) == [[CREATE]]
    assert driver.read(Stream.FLAGGED)[-1]["count"] == 5
