"""Records to fingerprints, in a child process, where a crash or a hang costs one record."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from dejavox import limits
from dejavox.audio import Samples
from dejavox.errors import DejavoxError
from dejavox.ingest.records import Reader, Record
from dejavox.settings import Settings
from dejavox_schemas.internal import Fingerprint


class DecoderProcess:
    """One child process. Use it from one thread at a time."""

    def __init__(self, settings: Settings, secret: bytes, *, one_shot: bool = False) -> None:
        """With `one_shot`, the child also puts each query to the one-shot check."""
        self._arguments = (settings, secret, one_shot)
        self._ready = False
        self._start()

    def __call__(self, records: Sequence[Record]) -> list[Fingerprint]:
        """A record that ends the child twice, the second time on its own, is rejected."""
        results = self._ask(records)
        if results is not None:
            return results
        reason = f"audio crashed the decoder, or took over {limits.MAX_CPU_SECONDS} s to decode"
        return [(self._ask([record]) or [_rejected(record, reason)])[0] for record in records]

    def wait_until_ready(self) -> None:
        if not self._ready:
            try:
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

    def _ask(self, records: Sequence[Record]) -> list[Fingerprint] | None:
        self.wait_until_ready()
        try:
            self._pipe.send(records)
            return self._receive()
        except (EOFError, OSError):
            self.close()
            self._start()
            return None

    def _receive(self) -> list[Fingerprint]:
        answer: list[Fingerprint] | DejavoxError = self._pipe.recv()
        if isinstance(answer, DejavoxError):
            raise answer
        return answer


def name_of(record: Record) -> str:
    """The id of a record that gives none."""
    return record.position.topic if record.is_audio_file else str(record.position)


def _rejected(record: Record, reason: str) -> Fingerprint:
    query_id = name_of(record)[: limits.MAX_ID_CHARS]
    return Fingerprint(query_id, record.position, "rejected", reason=reason)


def _serve(pipe: Connection, settings: Settings, secret: bytes, one_shot: bool) -> None:
    """Runs until the parent closes the pipe, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        try:
            handle = _handler(settings, secret, one_shot)
            pipe.send([])
            while True:
                pipe.send(handle(pipe.recv()))
        except DejavoxError as error:
            pipe.send(error)


def _handler(
    settings: Settings, secret: bytes, one_shot: bool
) -> Callable[[list[Record]], list[Fingerprint]]:
    """The imports are here so that only the child pays for them."""
    from dejavox.stages.fingerprint import Fingerprinter

    reader, fingerprinter = Reader(settings), Fingerprinter(settings.rules, secret)
    fingerprinter.warm_up()

    def fingerprint(record: Record) -> tuple[Fingerprint, Samples | None]:
        signal.setitimer(signal.ITIMER_PROF, limits.MAX_CPU_SECONDS)  # Its signal is fatal.
        try:
            reading = reader.read(record)
            if reading is None:
                return Fingerprint(name_of(record), record.position, "filtered"), None
            return fingerprinter.with_samples(reading, record.position, record.received_ms)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    if not one_shot:
        return lambda records: [fingerprint(record)[0] for record in records]
    from dejavox.oneshot.stage import OneShotStage

    one_shot_stage = OneShotStage(settings, secret)
    return lambda records: one_shot_stage([fingerprint(record) for record in records])
