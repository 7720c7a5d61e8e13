"""Fetches audio that a record points to, from S3-compatible storage or a folder.

A pointer is the sender's text, so only what lies under a prefix in the settings is read.
"""

import itertools
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from dejavox import limits
from dejavox.errors import Outage, Rejected
from dejavox.ingest.stores import AT_ONCE, AudioStore, Folder, NotThere, TooLarge
from dejavox.settings import Settings
from dejavox_schemas.internal import Position

NOT_LISTED = "audio points to a place that audio_prefixes does not list"

# A larger object is not prefetched, which bounds the memory that prefetching uses.
_AHEAD_BYTES = 2 * 2**20
# The budget for prefetched, unused audio, and the overhead charged per fetch, even a failed one.
_HELD_BYTES, _LEAST_BYTES = 128 * 2**20, 32 * 2**10
_LONGEST_POINTER = 2_048
_LOOK_AGAIN_S = 0.2
# A slow object is tried twice, and one that is late may be slow too.
_PATIENCE_S = limits.MAX_LATE_SECONDS + 3 * limits.MAX_FETCH_SECONDS
# Base64 may hold a slash, but no colon and no dot.
_POINTER = re.compile(r"[A-Za-z][A-Za-z0-9+]{1,9}://|/[^.]*\.")
_UNSAFE = re.compile(r"(^|/)\.{0,2}(/|$)|[\\\x00-\x1f\x7f\ud800-\udfff]")


class Request(NamedTuple):
    position: Position
    pointer: str
    sent_ms: int
    """When the record was sent.

    The wait for late audio is measured from this time, so a backlog is never held up.
    """


def is_pointer(text: str) -> bool:
    return len(text) <= _LONGEST_POINTER and bool(_POINTER.match(text))


class Pointers:
    """A reader, with prefetching, of the audio that records point to. Not thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._stores: dict[str, AudioStore] = {}
        for written in settings.audio_prefixes:
            prefix = _canonical(written).rstrip("/") + "/"
            if prefix.startswith("s3://"):
                from dejavox.ingest.s3 import Bucket

                self._stores[prefix] = Bucket(prefix, settings)
            else:
                self._stores[prefix] = Folder(prefix)
        self.is_on = bool(self._stores)
        self._ahead: dict[Position, tuple[Request, Future[bytes]]] = {}

    def as_pointer(self, audio: object) -> str | None:
        """Return the audio field as a pointer, or None if it is the audio itself."""
        if not isinstance(audio, str | bytes) or len(audio) > _LONGEST_POINTER:
            return None
        try:
            text = (audio if isinstance(audio, str) else audio.decode()).strip()
        except UnicodeDecodeError:
            return None
        return text if is_pointer(text) or text.startswith(tuple(self._stores)) else None

    def has_begun(self, position: Position) -> bool:
        return position in self._ahead

    def prefetch(self, requests: Iterable[Request]) -> None:
        """Start background fetches, up to the limit, and evict old results if memory is short.

        A worker alternates between partitions, so a result may wait several turns to be used.
        """
        under_way, held_bytes = 0, 0
        for position, (_, fetch) in reversed(list(self._ahead.items())):
            if not fetch.done():
                under_way += 1
                continue
            held_bytes += _LEAST_BYTES + (0 if fetch.exception() else len(fetch.result()))
            if held_bytes > _HELD_BYTES:
                del self._ahead[position]
        for request in itertools.islice(requests, max(AT_ONCE - under_way, 0)):
            self._ahead[request.position] = request, self._begin(request, _AHEAD_BYTES)

    def is_ready(self, position: Position) -> bool:
        return position not in self._ahead or self._ahead[position][1].done()

    def read(self, request: Request) -> bytes:
        """Return the audio that a request points to, using a prefetched result if there is one.

        Raises `Rejected` if the record is at fault, and `Outage` if the store is.
        """
        give_up_at = time.monotonic() + _PATIENCE_S
        try:
            begun = self._ahead.pop(request.position, None)
            if begun and begun[0].pointer == request.pointer:
                with suppress(TooLarge):
                    return begun[1].result(_PATIENCE_S)
            fetch = self._begin(request, limits.MAX_RECORD_BYTES)
            return fetch.result(give_up_at - time.monotonic())
        except TimeoutError:
            raise Outage("The store that holds the audio is not answering.") from None
        except Outage:
            self._ahead.clear()  # Other prefetches may have failed too, and must be retried.
            raise

    def _begin(self, request: Request, most_bytes: int) -> Future[bytes]:
        return _in_a_thread(lambda: self._fetch(request, most_bytes))

    def _fetch(self, request: Request, most_bytes: int) -> bytes:
        pointer = _canonical(request.pointer)
        prefix = max(filter(pointer.startswith, self._stores), key=len, default=None)
        if prefix is None:
            raise Rejected(NOT_LISTED)
        if _UNSAFE.search(name := pointer.removeprefix(prefix)):
            raise Rejected("audio points to a path with `..`, an empty step or a control character")
        while True:
            is_last = time.time() >= request.sent_ms / 1000 + limits.MAX_LATE_SECONDS
            try:
                return self._stores[prefix].read(name, most_bytes)
            except NotThere:
                if is_last:
                    raise
            time.sleep(_LOOK_AGAIN_S)


def _canonical(pointer: str) -> str:
    """Normalise a pointer: a file: URL becomes a path, and the s3: scheme becomes lower case.

    An S3 key is not percent-decoded, which matches the AWS command line.
    """
    scheme, _, rest = pointer.partition("://")
    if scheme.lower() == "file":
        return unquote(rest)
    return f"s3://{rest}" if scheme.lower() == "s3" else pointer


def _in_a_thread(work: Callable[[], bytes]) -> Future[bytes]:
    """Run `work` in a new daemon thread, and return its future.

    A pool's threads would keep the process from exiting while one is blocked on a dead mount.
    """
    future: Future[bytes] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
