"""The embedded runtime with a clock that the test sets, and the alerts that it has sent."""

from collections import deque

from dejavox.lab.bench import LabFingerprinter
from dejavox.rules import Rules
from dejavox.runtime.engine import Engine
from dejavox.runtime.topology import STREAM_OF, Stream

START_MS = 1_800_000_000_000

fingerprint = LabFingerprinter(Rules(), 0)


class Run:
    def __init__(self, rules=None, table=None, allow=None):
        self.alerts, self.now_s = [], 0
        self.engine = Engine(
            rules or Rules(), lambda: START_MS + round(self.now_s * 1000), table, allow
        )

    def __call__(self, fingerprint, now_s=None):
        """The verdict's word."""
        return self.check(fingerprint, now_s).verdict

    def check(self, fingerprint, now_s=None):
        self.now_s = self.now_s if now_s is None else now_s
        verdict = self.engine.check(fingerprint)
        self.engine.deliver(self.alerts.append)
        return verdict

    def tick(self, now_s):
        self.now_s = now_s
        self.engine.catch_up()
        self.engine.deliver(self.alerts.append)

    def finish(self):
        self.engine.finish()
        self.engine.deliver(self.alerts.append)

    @property
    def story(self):
        return [(a.activity.name, a.kind.value, a.severity.name, a.count) for a in self.alerts]


def through_cluster(stage, messages):
    """Gives a cluster stage the messages, and those that it sends itself. Returns the rest."""
    waiting, outputs = deque(messages), []
    while waiting:
        for output in stage.process(waiting.popleft(), START_MS):
            (waiting if STREAM_OF.get(type(output)) is Stream.POSTINGS else outputs).append(output)
    return outputs
