"""Records to fingerprints, in a child process, where a crash or a hang costs one record."""

import dataclasses
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

from msgspec.structs import replace

from dejavox import limits
from dejavox.audio import Samples
from dejavox.errors import DejavoxError, Outage
from dejavox.ingest.fields import ResultReading
from dejavox.ingest.records import Reader, Record
from dejavox.settings import Settings
from dejavox_schemas.internal import Fingerprint, OneShotResult

MODEL_FAILED = "the model crashed, or did not answer in time"

# The child stops taking records from a request once it has spent this long on it.
_SLICE_S = 0.25
_PREFETCH_EVERY = 4
# A model may have to be downloaded first.
_START_S = 900

_Done = tuple[Fingerprint, Samples | None]


class DecoderProcess:
    """One child process. Use it from one thread at a time."""

    def __init__(self, settings: Settings, secret: bytes, *, one_shot: bool = False) -> None:
        """Start the child. With `one_shot`, it also puts each query to the one-shot check."""
        self._arguments, self._one_shot = (settings, secret, one_shot), one_shot
        self._ready = False
        # After a failure, the records of that request go one by one, to find which is to blame.
        self._suspects = 0
        self.failures: list[str] = []
        """What has ended the child, as `decoder` or `model`, since the caller last cleared this."""
        self._start()

    def __call__(self, records: Sequence[Record]) -> list[Fingerprint]:
        fingerprints: list[Fingerprint] = []
        while len(fingerprints) < len(records):
            fingerprints += self.some_of(records[len(fingerprints) :])
        return fingerprints

    def some_of(self, records: Sequence[Record]) -> list[Fingerprint]:
        """Fingerprint as many of the first records as a short time allows, perhaps none.

        A record that ends the child twice, the second time on its own, is given up on.
        """
        is_suspect = self._suspects > 0
        decoded, checked = self._ask(records[:1] if is_suspect else records)
        if checked is None and not is_suspect:
            self._suspects = len(decoded or records)
            return []
        self._suspects -= is_suspect
        if checked is not None:
            return checked
        return [_unchecked_by_model(decoded[0]) if decoded else self._refuse(records[0])]

    def wait_until_ready(self) -> None:
        if not self._ready:
            try:
                with self._killed_after(_START_S):
                    self._receive()
            except (EOFError, OSError):
                raise DejavoxError("The decoding process did not start.") from None
            self._ready = True

    def close(self) -> None:
        self._child.kill()
        self._child.join()
        self._pipe.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
        self._child.start()
        self._ready = False
        theirs.close()

    def _refuse(self, record: Record) -> Fingerprint:
        """Reject a record. It is read again without its audio, to count against its account."""
        reason = f"audio crashed the decoder, or took over {limits.MAX_CPU_SECONDS} s to decode"
        refused = dataclasses.replace(record, refusal=reason)
        for attempt in (refused, dataclasses.replace(refused, value=b"")):
            if fingerprints := self._ask([attempt])[1]:
                return fingerprints[0]
        raise DejavoxError("The decoding process keeps ending, whatever it is given.")

    def _ask(
        self, records: Sequence[Record]
    ) -> tuple[list[Fingerprint] | None, list[Fingerprint] | None]:
        """Return the fingerprints before and after the one-shot check, or None where it failed."""
        self.wait_until_ready()
        decoded = None
        try:
            with self._killed_after(limits.MAX_WALL_SECONDS):
                self._pipe.send(records)
                decoded = self._receive()
            if not self._one_shot:
                return decoded, decoded
            with self._killed_after(limits.MAX_MODEL_SECONDS):
                return decoded, self._receive()
        except (EOFError, OSError):
            self.failures.append("model" if decoded else "decoder")
            self.close()
            self._start()
            return decoded, None

    @contextmanager
    def _killed_after(self, seconds: float) -> Iterator[None]:
        """Kill the child if the block takes too long. A stopped child would block it for ever."""
        deadline = threading.Timer(seconds, self._child.kill)
        deadline.daemon = True
        deadline.start()
        try:
            yield
        finally:
            deadline.cancel()

    def _receive(self) -> list[Fingerprint]:
        answer: list[Fingerprint] | DejavoxError = self._pipe.recv()
        if isinstance(answer, DejavoxError):
            raise answer
        return answer


def name_of(record: Record) -> str:
    """Make an id for a record that gives none."""
    return record.position.topic if record.is_audio_file else str(record.position)


def _unchecked_by_model(fingerprint: Fingerprint) -> Fingerprint:
    query = fingerprint.query
    return replace(
        fingerprint, one_shot=query and OneShotResult(query, "unchecked", MODEL_FAILED, 0)
    )


def _serve(pipe: Connection, settings: Settings, secret: bytes, one_shot: bool) -> None:
    """Run the child, until the parent closes the pipe or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        try:
            reader, check = Reader(settings), None
            fingerprint = _fingerprinting(reader, settings, secret)
            if one_shot:
                from dejavox.oneshot.stage import OneShotStage

                check = OneShotStage(settings, secret)
            pipe.send([])
            while True:
                try:
                    done = _one_slice(pipe.recv(), reader, fingerprint)
                except Outage as error:
                    pipe.send(error)
                    continue
                pipe.send([each for each, _ in done])
                if check:
                    pipe.send(check(done))
        except DejavoxError as error:
            pipe.send(error)


def _one_slice(
    records: Sequence[Record], reader: Reader, fingerprint: Callable[[Record], _Done]
) -> list[_Done]:
    """Fingerprint the first record, and any later ones whose audio needs no waiting for."""
    done: list[_Done] = []
    started = time.monotonic()
    for at, record in enumerate(records):
        if at % _PREFETCH_EVERY == 0:
            with _limited_cpu():
                reader.prefetch(records[at:])
        if done and (time.monotonic() - started > _SLICE_S or not reader.is_ready(record)):
            break
        try:
            with _limited_cpu():
                done.append(fingerprint(record))
        except Outage:
            if not done:
                raise
            break
    return done


@contextmanager
def _limited_cpu() -> Iterator[None]:
    signal.setitimer(signal.ITIMER_PROF, limits.MAX_CPU_SECONDS)  # Its signal is fatal.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _fingerprinting(reader: Reader, settings: Settings, secret: bytes) -> Callable[[Record], _Done]:
    from dejavox.stages.fingerprint import Fingerprinter

    fingerprinter = Fingerprinter(settings.rules, secret)
    fingerprinter.warm_up()

    def fingerprint(record: Record) -> _Done:
        reading = reader.read_event(record)
        if reading is None:
            return Fingerprint(name_of(record), record.position, "filtered"), None
        if isinstance(reading, ResultReading):
            return fingerprinter.of_result(reading, record.position), None
        return fingerprinter.with_samples(reading, record.position, record.received_ms)

    return fingerprint
