"""Costly records delay only their own partition."""

import asyncio
from types import SimpleNamespace

from faust.types import TP

from dejavox_streams.worker import inputs
from tests.kafka.rig import batch

COSTLY, CHEAP = TP("queries", 0), TP("queries", 1)


def opened(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(
        inputs, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: 0)
    )
    every = inputs.Inputs()
    every.topics["queries"] = waiting = inputs.InputQueue(every, "test")
    every.open({COSTLY: 0, CHEAP: 0})
    return every, waiting, clock


def test_a_cheap_partition_waits_for_one_costly_record_and_not_for_the_backlog(monkeypatch):
    every, waiting, clock = opened(monkeypatch)
    waiting.add(batch(COSTLY, *range(150)))
    waiting.add(batch(CHEAP, *range(300)))
    while every.finished[CHEAP] < 300:
        with waiting.take(32) as work:
            for record in work.until_time_is_up():
                clock.now += 2 if record.partition == COSTLY.partition else 0.003
    assert every.finished[COSTLY] == 1


def test_a_stage_is_stalled_only_while_it_has_work_and_fails_at_it(monkeypatch):
    _, waiting, clock = opened(monkeypatch)
    waiting.add(batch(CHEAP, 0, 1, 2))
    for has_failed, stalled_s in ((True, 60), (False, 0), (True, 60)):
        with waiting.take(1) as work:
            work.done, work.has_failed = 1, has_failed
            clock.now += 60
        assert waiting.stalled_s == stalled_s
    assert not asyncio.run(waiting.has_work())
    assert waiting.stalled_s == 0
