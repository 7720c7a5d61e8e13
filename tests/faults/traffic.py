"""A steady stream of genuine queries, attacks, redeliveries and junk, to go on during a fault."""

import random
import threading

import orjson

from tests.support.speech import probes, record, voice

PARTITIONS = 4
_PER_SECOND = 16
_MOST_PER_ROUND = 2_000


class Traffic:
    def __init__(self, deployment, seed):
        self._deployment, self._seed, self._random = deployment, seed, random.Random(seed)
        self._attacks, self._made = [], 0
        self.sent = []
        """Each record, with its query's id, or None for junk, or "" for a result."""
        self.places = {}
        """The partition and offset of each record, by its index in `sent`."""

    def burst(self, count):
        for _ in range(count):
            self._send(*self._next())

    def __enter__(self):
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._flow)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        self.finish()

    def finish(self):
        """Attacks end with their round."""
        while self._attacks:
            for sending in self._attacks.pop():
                self._send(*sending)
        assert self._deployment.producer.flush(120) == 0
        assert len(self.places) == len(self.sent)

    def _flow(self):
        for _ in range(_MOST_PER_ROUND):
            if self._stop.wait(1 / _PER_SECOND):
                return
            self.burst(1)

    def _next(self):
        self._made += 1
        name, chance = f"q{self._made}", self._random.random()
        speech = voice([self._seed, self._made], 1.5)
        if chance < 0.04:
            return record(b"junk", name, tenant=name), None
        if chance < 0.08 and self.sent:
            return self._random.choice(self.sent[-20:])
        if chance < 0.4:
            return record(speech, name, speaker=f"customer-{self._made % 50}"), name
        if len(self._attacks) < 3:
            self._attacks.append(list(self._attack(speech, name)))
        attack = self._random.choice(self._attacks)
        if len(attack) == 1:
            self._attacks.remove(attack)
        return attack.pop(0)

    def _attack(self, speech, name):
        """Decisions come late. The last probe of a long attack is accepted, which is critical."""
        for n, x in enumerate(probes(speech, self._random.randint(3, 16))):
            probe = f"{name}-{n}"
            yield record(x, probe, speaker=f"{name}-victim-{n % 2}", time=1e9 + n), probe
            if n in (0, 15):
                yield orjson.dumps({"id": probe, "accepted": n == 15}), ""

    def _send(self, value, name):
        index = len(self.sent)
        self.sent.append((value, name))

        def delivered(error, message):
            if not error:
                self.places[index] = (message.partition(), message.offset())

        producer, partition = self._deployment.producer, self._random.randrange(PARTITIONS)
        producer.produce(self._deployment.topic, value, partition=partition, on_delivery=delivered)
        producer.poll(0)
