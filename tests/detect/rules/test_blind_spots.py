"""Queries that could not be checked."""

from tests.detect.rules.switches import HUGE, fails_without
from tests.detect.rules.traffic import Detector, new_rng, pause, phrase


def pages_from(accounts, checked_between=0):
    """Each account in turn sends a query with no speech, and then that many with some."""
    rng, detector = new_rng(), Detector()
    for account in accounts:
        detector.see(pause(0), account)
        for _ in range(checked_between):
            detector.see(phrase(rng, 8), account)
    return [alert for alert in detector.alerts if alert.is_alert]


@fails_without(run_queries=HUGE)
def test_an_account_where_the_detector_is_blind_is_reported():
    pages = [(page.kind, page.severity.name, page.count) for page in pages_from(30 * ["a"])]
    assert pages == [("unscorable", "MEDIUM", 30)]


@fails_without(run_queries=2)
def test_a_customer_with_a_muted_microphone_is_not_reported():
    assert not pages_from(29 * ["a"])


def test_an_account_whose_queries_are_mostly_checked_is_not_reported():
    assert not pages_from(80 * ["a"], checked_between=2)


@fails_without(broken_client_accounts=HUGE)
def test_a_client_that_is_broken_at_every_account_is_reported_once():
    pages = pages_from([f"a{n % 10}" for n in range(400)])
    assert ["a client may be broken" in page.reason for page in pages] == [True]


@fails_without(broken_client_accounts=1)
def test_two_blind_accounts_have_a_finding_each():
    assert [page.accounts for page in pages_from(40 * ["a"] + 40 * ["b"])] == [1, 1]


def test_accounts_that_go_blind_one_after_another_soon_stop_paging():
    assert len(pages_from([f"a{n // 40}" for n in range(400)])) == 2


def test_a_client_that_is_broken_for_callers_who_name_no_account_is_reported():
    assert len(pages_from(100 * [""])) == 1
