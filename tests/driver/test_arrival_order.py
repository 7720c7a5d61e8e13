"""The same audio at one account gives the same findings, in whatever order it arrives."""

import itertools

import pytest

from dejavox.runtime.topology import Stream
from tests.driver.driver import Driver
from tests.driver.outcome import activities, outcome
from tests.support.speech import HOUR, T0, record, voice

X = voice(1)


def use(at_s):
    return record(X, f"at-{at_s}", time=T0 + at_s, speaker="a", accepted=True)


def alerts_after(times_s, apart_s):
    driver = Driver()
    for at_s in times_s:
        driver.send([use(at_s)])
        driver.settle()
        driver.wait(apart_s)
    driver.wait(26 * HOUR)
    return driver.read(Stream.ALERTS), driver.read(Stream.FLAGGED)


@pytest.mark.parametrize("times_s", list(itertools.permutations([0, 200, 400])))
def test_retries_out_of_order_send_no_alert_and_flag_nobody(times_s):
    assert alerts_after(times_s, apart_s=10) == ([], [])


def test_a_retry_that_comes_after_the_hold_withdraws_the_finding():
    (opened, withdrawn), _ = alerts_after([0, 400, 200], apart_s=120)
    assert (opened["severity"], withdrawn["severity"]) == ("Critical", "Informational")
    assert withdrawn["activity_name"] == "Close"
    assert "withdrawn" in withdrawn["message"]


def test_a_replay_after_a_withdrawal_is_a_new_finding():
    alerts, _ = alerts_after([0, 400, 200, 5_000], apart_s=120)
    assert activities(alerts) == [[1, 3], [1, 3]]
    assert outcome(alerts) == [(["at-0", "at-200", "at-400", "at-5000"], "replay", "Critical", 2)]


@pytest.mark.parametrize("times_s", list(itertools.permutations([0, 100, 500, 2_000])))
def test_a_true_replay_has_one_count_in_any_order(times_s):
    alerts, flagged = alerts_after(times_s, apart_s=10)
    names = sorted(f"at-{at_s}" for at_s in times_s)
    assert outcome(alerts) == [(names, "replay", "Critical", 3)]
    assert sorted(verdict["id"] for verdict in flagged) == names


def test_a_replay_that_no_retry_could_explain_is_not_held():
    driver = Driver()
    driver.send([use(0), use(601)])
    driver.settle()
    assert [alert["severity"] for alert in driver.read(Stream.ALERTS)] == ["Critical"]
