"""The backend with no broker: the history is in this process, and alerts go to standard output."""

import asyncio
import secrets
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NoReturn, TypeVar

from dejavox.alerts import Formatter
from dejavox.errors import DejavoxError
from dejavox.ingest.files import now_ms
from dejavox.runtime.embedded import Embedded
from dejavox.runtime.opening import open_state
from dejavox.server import metrics
from dejavox.server.inquiry import Inquiry
from dejavox.server.tasks import first_of
from dejavox.settings import Settings
from dejavox.stages.cluster.stage import warm_up
from dejavox_schemas.finding import Finding
from dejavox_schemas.internal import Fingerprint
from dejavox_schemas.public import Verdict

_TICK_EVERY_S = 0.25

_T = TypeVar("_T")


class EmbeddedBackend:
    """One thread owns the state. Another prints, so that a full pipe holds up no verdict."""

    def __init__(self, settings: Settings) -> None:
        if settings.pseudonymise and not (settings.secret or settings.state):
            raise DejavoxError("Pseudonyms need a secret: set DEJAVOX_SECRET, or use --state.")
        self._settings, self._cleanup = settings, ExitStack()
        self._state_thread, self._printing_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._is_usable = False
        self._has_alerts = asyncio.Event()
        self._failure: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self.faults: list[str] = []

    async def open(self) -> bytes:
        return await self._with_state(self._open)

    async def run(self) -> NoReturn:
        await first_of(self._keep_ticking(), self._keep_printing(), self._failure)
        raise AssertionError

    async def submit(self, fingerprint: Fingerprint, inquiry: Inquiry) -> None:
        try:
            flagged = await self._with_state(lambda: self._add(fingerprint))
        except Exception as error:
            if not self._failure.done():
                self._failure.set_exception(error)
            raise
        self._has_alerts.set()
        if flagged:
            inquiry.flag(flagged)
        inquiry.finish()

    async def close(self) -> None:
        await asyncio.to_thread(self._printing_thread.shutdown)
        await self._with_state(self._close)
        self._state_thread.shutdown()

    def _open(self) -> bytes:
        settings = self._settings
        table, secret = None, (settings.secret or secrets.token_urlsafe(32)).encode()
        if settings.state:
            table, secret = self._cleanup.enter_context(open_state(settings))
        warm_up(settings.rules)
        self._formatter = Formatter(settings, secret)
        self._embedded = Embedded(settings.rules, now_ms, table, settings.allow)
        self._is_usable = True
        return secret

    def _add(self, fingerprint: Fingerprint) -> Verdict | None:
        """After a failure half-way through a query, the state in memory is never used again."""
        if not self._is_usable:
            raise DejavoxError("The history has failed.")
        self._is_usable = False
        self._embedded.add(fingerprint)
        self._is_usable = True
        return self._embedded.verdict_for(fingerprint)

    def _close(self) -> None:
        with self._cleanup:
            if self._is_usable:
                self._embedded.finish()
                self._embedded.deliver(self._print)

    async def _keep_ticking(self) -> NoReturn:
        """Queries get their turn between the slices of expiry."""
        while True:
            await self._with_state(self._embedded.tick)
            self._has_alerts.set()
            if not await self._with_state(self._embedded.expire_slice):
                await asyncio.sleep(_TICK_EVERY_S)

    async def _keep_printing(self) -> NoReturn:
        while True:
            await self._has_alerts.wait()
            self._has_alerts.clear()
            if self._embedded.unsent.oldest():
                await asyncio.wrap_future(self._printing_thread.submit(self._print_oldest))
                self._has_alerts.set()

    def _print_oldest(self) -> None:
        """Both steps are made in one thread, so that stopping the server cannot come between."""
        if alert := self._embedded.unsent.oldest():
            self._print(alert)
            self._state_thread.submit(self._embedded.unsent.remove_oldest).result()

    def _print(self, alert: Finding) -> None:
        sys.stdout.buffer.write(self._formatter(alert) + b"\n")
        sys.stdout.buffer.flush()
        metrics.ALERTS.labels(alert.kind.value, alert.severity.name.lower()).inc()

    async def _with_state(self, work: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self._state_thread.submit(work))
