"""The backend with no broker: the history is in this process, and alerts go to standard output."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NoReturn, TypeVar

from dejavox.runtime.engine import Engine, require_a_lasting_secret
from dejavox.server import metrics
from dejavox.server.inquiry import Inquiry
from dejavox.server.tasks import first_of
from dejavox.settings import Settings
from dejavox.stages.compiling import warm_up
from dejavox_schemas.finding import Finding
from dejavox_schemas.internal import Fingerprint
from dejavox_schemas.public import Verdict

_TICK_EVERY_S = 0.25

_T = TypeVar("_T")


class EmbeddedBackend:
    """Runs the engine in one thread and prints in another, so a full pipe holds up no verdict."""

    def __init__(self, settings: Settings) -> None:
        require_a_lasting_secret(settings)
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
            self._is_usable = False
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
        engine = self._cleanup.enter_context(Engine.open(self._settings))
        engine.load()
        warm_up(self._settings.rules)
        self._engine, self._is_usable = engine, True
        return engine.secret

    def _add(self, fingerprint: Fingerprint) -> Verdict | None:
        self._engine.add(fingerprint)
        return self._engine.verdict_for(fingerprint)

    def _close(self) -> None:
        with self._cleanup:
            if self._is_usable:
                self._engine.finish()
                self._engine.deliver(self._print)

    async def _keep_ticking(self) -> NoReturn:
        """Close findings and expire rows. Queries get their turn between the slices."""
        while True:
            await self._with_state(self._engine.tick)
            self._has_alerts.set()
            if not await self._with_state(self._engine.expire_slice):
                await asyncio.sleep(_TICK_EVERY_S)

    async def _keep_printing(self) -> NoReturn:
        while True:
            await self._has_alerts.wait()
            self._has_alerts.clear()
            if self._engine.unsent.oldest():
                await asyncio.wrap_future(self._printing_thread.submit(self._print_oldest))
                self._has_alerts.set()

    def _print_oldest(self) -> None:
        """Print an alert and remove it, in one thread so that stopping cannot come between."""
        if alert := self._engine.unsent.oldest():
            self._print(alert)
            self._state_thread.submit(self._engine.unsent.remove_oldest).result()

    def _print(self, alert: Finding) -> None:
        self._engine.print(alert)
        metrics.ALERTS.labels(alert.kind.value, alert.severity.name.lower()).inc()

    async def _with_state(self, work: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self._state_thread.submit(work))
