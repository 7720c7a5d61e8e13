"""Runs of queries that the verifier rejected, none of which is like another."""

from msgspec.structs import replace

from tests.detect.rules.switches import HUGE, fails_without
from tests.detect.rules.traffic import Detector, altered, filed, new_rng, pause, phrase
from tests.support.embedded import START_MS

DAY_S = 86_400


class Account(Detector):
    def __init__(self):
        super().__init__()
        self.rng = new_rng()

    def tries(self, accepted, at_s=0, speaker="a", **fields):
        time_ms = START_MS + 1000 * at_s
        query = filed(phrase(self.rng, 12), speaker, accepted=accepted, time_ms=time_ms, **fields)
        return self(query, at_s)

    def fails(self, times):
        return [self.tries(False) for _ in range(times)]


@fails_without(run_queries=HUGE)
def test_thirty_failures_open_a_finding():
    account = Account()
    assert account.fails(31) == 29 * ["clear"] + 2 * ["suspect"]
    assert account.story == [("CREATE", "failed-attempts", "MEDIUM", 30)]


@fails_without(run_queries=10)
def test_a_customer_with_a_cold_pages_nobody():
    account = Account()
    assert {*account.fails(10), account.tries(True)} == {"clear"}
    assert not account.alerts


def test_an_account_that_is_mostly_accepted_pages_nobody():
    account = Account()
    assert {account.tries(accepted=n % 3 > 0) for n in range(300)} == {"clear"}


def test_failures_at_many_accounts_or_at_none_page_nobody():
    account = Account()
    for n in range(200):
        account.tries(False, speaker=f"a{n % 10}" if n % 2 else "")
    assert not account.alerts


def test_queries_with_no_decision_do_not_dilute_a_run():
    account = Account()
    for accepted in 30 * [None, None, False]:
        account.tries(accepted)
    assert account.kinds == {"failed-attempts"}


@fails_without(account_queries=59)
def test_a_failure_that_arrives_sixty_queries_late_still_completes_its_run():
    """A window with room for only the longest run would have dropped the other 29 by then."""
    account = Account()
    for at_s in range(90):
        if at_s != 29:
            account.tries(accepted=at_s > 29, at_s=at_s)
    assert not account.alerts
    late = filed(phrase(account.rng, 12), "a", accepted=False, time_ms=START_MS + 29_000)
    account(late, 90)
    assert account.kinds == {"failed-attempts"}


def test_an_acceptance_after_a_run_is_critical():
    account = Account()
    account.fails(30)
    assert [account.tries(None), account.tries(True), account.tries(True)] == 3 * ["suspect"]
    assert account.story[1:] == [("UPDATE", "failed-attempts", "CRITICAL", 31)]
    assert account.alerts[-1].reason == (
        "The verifier rejected 30 attempts at 1 account, most of its recent ones, "
        "and then accepted one."
    )


@fails_without(climb_share=2)
def test_scores_that_climb_raise_the_finding():
    account = Account()
    for n in range(40):
        account.tries(False, score=0.3 + n / 200 + account.rng.normal(0, 0.02))
    assert account.alerts[-1].severity.name == "HIGH"


@fails_without(climb_share=0.2)
def test_scores_that_only_wander_do_not():
    account = Account()
    for _ in range(60):
        account.tries(False, score=account.rng.normal(0.3, 0.02))
    assert [alert.severity.name for alert in account.alerts] == ["MEDIUM"]


def test_the_customers_own_calls_are_suspect_until_the_finding_closes_and_do_not_keep_it_open():
    account = Account()
    account.fails(30)
    verdicts = [account.tries(True, round(days * DAY_S)) for days in (0.9, 1.8, 2.2, 3.1)]
    assert verdicts == ["suspect", "suspect", "clear", "clear"]
    assert [activity for activity, *_ in account.story if activity != "UPDATE"] == [
        "CREATE",
        "CLOSE",
    ]


def test_probing_that_has_its_finding_gets_no_second_one():
    account = Account()
    recording = phrase(account.rng)
    for _ in range(70):
        account(filed(altered(account.rng, recording, 2), "a", accepted=False))
    assert account.kinds == {"probing"}
    account.fails(30)
    assert account.kinds == {"probing", "failed-attempts"}


def test_queries_that_cannot_be_checked_get_no_second_finding():
    account = Account()
    for _ in range(40):
        account(filed(pause(0), "a", accepted=False))
    assert account.kinds == {"unscorable"}


def test_a_few_queries_that_cannot_be_checked_buy_no_more_attempts():
    account = Account()
    for _ in range(15):
        account(filed(pause(0), "a", accepted=False))
        account.tries(False)
    assert account.story == [("CREATE", "failed-attempts", "MEDIUM", 30)]


def test_a_redelivered_failure_counts_once():
    account = Account()
    for query in 3 * [filed(phrase(account.rng, 12), "a", accepted=False) for _ in range(29)]:
        account(query)
    assert not account.alerts


def test_a_decision_counts_when_the_same_query_comes_again_with_it():
    account = Account()
    for _ in range(30):
        asked = filed(phrase(account.rng, 12), "a")
        decided = replace(asked.posting, query=replace(asked.query, accepted=False))
        account(asked)
        account(replace(asked, posting=decided))
    assert account.story == [("CREATE", "failed-attempts", "MEDIUM", 30)]
