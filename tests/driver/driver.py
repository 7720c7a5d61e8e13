"""Runs the real topology, serialisers, partitions and checkpoint, with lists in place of a broker.

Nothing happens until a step is taken. `settle` takes them in an orderly way. `disturb` draws them
from the seed, so that partitions overtake each other, inputs are read twice, the clock jumps, and
the worker dies between any two steps of a checkpoint, with or without its disk.
"""

import functools
import random
import shutil
from collections import Counter, defaultdict, deque

import orjson
from faust.types import TP
from msgspec.structs import replace

from dejavox.alerts import Formatter
from dejavox.ingest import records
from dejavox.ingest.fields import ResultReading
from dejavox.runtime import expiry, topology
from dejavox.runtime.allowlist import AllowList
from dejavox.runtime.changelog import Changelog, Stored
from dejavox.runtime.partition import Partition
from dejavox.runtime.topology import Place, Stream
from dejavox.runtime.wire import Wire
from dejavox.settings import Settings
from dejavox.stages.fingerprint import Fingerprinter
from dejavox.state.deployment import Deployment
from dejavox.state.memory import MemoryStore
from dejavox.state.rocks import RocksStore
from dejavox.state.table import Table
from dejavox_schemas.internal import Position
from dejavox_streams.worker.checkpoint import Checkpoint, ProducerRecord

START_MS = 1_800_000_000_000
QUERIES = "queries"
PARTITIONS = {QUERIES: 3, Stream.POSTINGS: 3, Stream.MATCHES: 2}
INPUTS = [TP(topic, n) for topic, count in PARTITIONS.items() for n in range(count)]
STATEFUL = [tp for tp in INPUTS if tp.topic != QUERIES]
SETTINGS = Settings(secret="the driver's secret")
HISTORY = Deployment.new(SETTINGS, 3, 2).unlock(SETTINGS, "", "")

_reader, _fingerprinter = records.Reader(SETTINGS), Fingerprinter(SETTINGS.rules, HISTORY.secret)


@functools.cache
def fingerprint_of(value):
    """Decoding is most of the cost, so every schedule shares it. Records must give their time."""
    position = Position(QUERIES)
    reading = _reader.read_event(records.Record(value, position, 2 * START_MS))
    if isinstance(reading, ResultReading):
        return _fingerprinter.of_result(reading, position)
    return _fingerprinter.with_samples(reading, position, 2 * START_MS)[0]


def _at(position, fingerprint):
    posting = fingerprint.posting
    posting = posting and replace(posting, query=replace(posting.query, position=position))
    return replace(fingerprint, position=position, posting=posting)


def changelog_of(tp):
    return TP(f"{tp.topic} changelog", tp.partition)


class _Until:
    """Awaitable with no event loop: the checkpoint pauses here until the driver resumes it."""

    def __init__(self, is_done, result=None):
        self._is_done, self._result = is_done, result

    def __await__(self):
        yield
        while not self._is_done():
            yield
        return self._result


class _MemoryDisk(MemoryStore):
    def close(self):
        pass


class Broker:
    """Partitions as lists. A record that has been sent is in flight until it is delivered."""

    def __init__(self, clock):
        self._clock = clock
        self.logs = defaultdict(list)
        self.in_flight = defaultdict(deque)
        self.committed = {}

    def queue(self, sent):
        """Returns the list that the records' offsets are added to as they are delivered."""
        offsets = []
        for record in sent:
            tp = TP(record.topic, record.partition or 0)
            self.in_flight[tp].append((record.value, self._clock(), offsets))
        return offsets

    def deliver(self, tp):
        value, timestamp, offsets = self.in_flight[tp].popleft()
        offsets.append(len(self.logs[tp]))
        self.logs[tp].append((value, timestamp))
        if not self.in_flight[tp]:
            del self.in_flight[tp]

    def deliver_all(self):
        while self.in_flight:
            self.deliver(next(iter(self.in_flight)))

    async def send(self, sent):
        offsets = self.queue(sent)
        return _Until(lambda: len(offsets) == len(sent), offsets)

    async def drain(self):
        ends = {tp: len(self.logs[tp]) + len(queue) for tp, queue in self.in_flight.items()}
        await _Until(lambda: all(len(self.logs[tp]) >= end for tp, end in ends.items()))

    async def confirm_membership(self):
        await _Until(lambda: True)

    async def commit_offsets(self, offsets):
        await _Until(lambda: True)
        self.committed |= offsets


class Driver:
    def __init__(self, seed=0, folder=None, **settings):
        """With a folder, state is in RocksDB, and otherwise in memory."""
        self.random, self.now_ms = random.Random(seed), START_MS
        self.broker = Broker(lambda: self.now_ms)
        self._folder, self._settings, self.disks = folder, settings, {}
        self.lone_results, self.passed_over = 0, Counter()
        self._start()

    def send(self, values):
        """Put records on the queries topic, each in a partition that the seed chooses."""
        for value in values:
            tp = TP(QUERIES, self.random.randrange(PARTITIONS[QUERIES]))
            self.broker.logs[tp].append((value, self.now_ms))

    def read(self, stream):
        return [orjson.loads(value) for value, _ in self.broker.logs[TP(stream, 0)]]

    def wait(self, seconds):
        """Let the time pass, and then do all that a running worker would have done."""
        self.now_ms += round(seconds * 1000)
        self.tick()
        self.expire()
        self.settle()

    def settle(self):
        """Until every input has been read and committed."""
        while True:
            self.broker.deliver_all()
            if unread := self._unread():
                self.consume(unread[0], len(self.broker.logs[unread[0]]))
            elif self._checkpoint or self._finished.items() - self.broker.committed.items():
                self.step_checkpoint()
            else:
                return

    def disturb(self, steps, within_s):
        """Take that many steps at random, in which the clock moves by at most `within_s`."""
        choose, end_ms = self.random.choice, self.now_ms + within_s * 1000

        def consume():
            if unread := self._unread():
                self.consume(choose(unread), self.random.randint(1, 4))

        def deliver():
            if self.broker.in_flight:
                self.broker.deliver(choose(list(self.broker.in_flight)))

        def move_clock():
            self.now_ms = min(self.now_ms + choose([10, 1_000, 70_000, 3_600_000]), end_ms)
            self.expire()

        weights = {
            consume: 30,
            deliver: 60,
            self.step_checkpoint: 30,
            move_clock: 2,
            self.tick: 1,
            lambda: self.redeliver(choose(INPUTS)): 1,
            lambda: self.crash(lose_disk=self.random.random() < 0.3): choose([0.2, 1]),
        }
        for step in self.random.choices(list(weights), list(weights.values()), k=steps):
            step()

    def consume(self, tp, count):
        """What an agent does with one slice."""
        start = self._positions[tp]
        batch = list(enumerate(self.broker.logs[tp][start : start + count], start))
        if tp.topic == QUERIES:
            read = (
                _at(Position(*tp, offset), fingerprint_of(value)) for offset, (value, _) in batch
            )
            self.publish(out for each in read for out in topology.after_fingerprint(each))
        else:
            parcels = (self.wire.open(Place(*tp), offset, *record) for offset, record in batch)
            self._send(self.wire.process(tp.topic, ((self.partition(tp), p) for p in parcels))[1])
        self._positions[tp] = self._finished[tp] = start + len(batch)

    def publish(self, outputs):
        self._send(self.wire.serialise(outputs))

    def partition(self, tp):
        return self._partitions[tp]

    def tick(self):
        self._allow_list.refresh()
        self._send(self.wire.tick(Place(*tp)) for tp in STATEFUL)

    def expire(self):
        for disk in self.disks.values():
            while True:
                expired = expiry.expire_slice(disk, self.rules, self.now_ms)
                self.lone_results += expired.lone_results
                if not expired.has_more:
                    break

    def step_checkpoint(self):
        """Begin a checkpoint, or resume the one in progress until it next waits."""
        self._checkpoint = self._checkpoint or self._checkpointer.run()
        try:
            self._checkpoint.send(None)
        except StopIteration:
            self._checkpoint = None

    def redeliver(self, tp):
        """As after a commit that failed: the input is read again, and the state stays as it is."""
        self._positions[tp] = self.broker.committed.get(tp, 0)

    def crash(self, *, lose_disk=False, down_s=0, **settings):
        """Records in flight are lost. The worker starts again, perhaps with other settings."""
        self.stop()
        self.broker.in_flight.clear()
        if lose_disk:
            self.disks.clear()
            if self._folder:
                shutil.rmtree(self._folder)
        self.now_ms += round(down_s * 1000)
        self._settings |= settings
        self._start()

    def stop(self):
        if self._checkpoint:
            self._checkpoint.close()
        for disk in self.disks.values():
            disk.close()

    def _start(self):
        settings = Settings.parse(self._settings)
        self.rules, self._allow_list = settings.rules, AllowList(settings.allow)
        self.wire = Wire(HISTORY, Formatter(settings, HISTORY.secret), lambda: self.now_ms)
        self._partitions, self.changelogs = {}, {}
        for tp in STATEFUL:
            self._recover(tp)
        self._positions = {tp: self.broker.committed.get(tp, 0) for tp in INPUTS}
        self._finished, self._checkpoint = {}, None
        self._checkpointer = Checkpoint(
            self._finished, lambda: self.changelogs, self.broker, self.broker
        )

    def _recover(self, tp):
        if self._folder:
            self._folder.mkdir(exist_ok=True)
            self.disks[tp] = RocksStore(self._folder / "-".join(map(str, tp)))
        table = Table(self.disks.setdefault(tp, _MemoryDisk()), self.rules.keep_ms, HISTORY.seal)
        changelog = Changelog(table, Place(*tp), HISTORY, self.rules)
        log = self.broker.logs[changelog_of(tp)]
        for offset in range(changelog.next_offset, len(log)):
            self.passed_over[changelog.restore(Stored(offset, *log[offset]))] += 1
        changelog.restored_to(len(log))
        self.changelogs[changelog_of(tp)] = changelog
        self._partitions[tp] = Partition(
            table, self.rules, lambda: self.now_ms, self._allow_list, tp.partition
        )

    def _send(self, outgoing):
        self.broker.queue([ProducerRecord(*record) for record in outgoing])

    def _unread(self):
        return [tp for tp in INPUTS if self._positions[tp] < len(self.broker.logs[tp])]
