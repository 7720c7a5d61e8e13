"""The Python API: a verdict for one query, inline."""

import os
import secrets
import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import msgspec

from dejavox.alerts import Formatter
from dejavox.detect.fingerprint import Fingerprinter
from dejavox.detect.rules import Profile
from dejavox.embedded import Embedded
from dejavox.errors import DejavoxError
from dejavox.ingest.files import now_ms
from dejavox.settings import Settings
from dejavox.state.folder import open_state
from dejavox_schemas.finding import Finding
from dejavox_schemas.internal import Position
from dejavox_schemas.public import Query, Verdict


class Detector:
    """Remembers the queries that it is shown. Threads may share one.

    Args:
        profile: `default`, or `paper` for LSH-GPD as published.
        window: How far apart two queries may be and still match, such as `"24h"`, or seconds.
        state: A folder in which history outlasts this object. Without one, it is kept in memory.
        secret: Salts the hashes. Without one, a random one is made, and kept with the state.
        on_alert: Called with each alert, as the line that the alerts topic would carry.
        **options: Any other setting, by its name in a settings file: `allow`, `format`, or
            `model`, `calibration` and `enrol`.
    """

    def __init__(
        self,
        *,
        profile: Profile = "default",
        window: str | float = "24h",
        state: str | os.PathLike[str] | None = None,
        secret: str | None = None,
        on_alert: Callable[[str], object] | None = None,
        **options: object,
    ) -> None:
        options |= {"profile": profile, "window": window, "secret": secret, "state": state}
        settings = Settings.parse(options)
        self._lock, self._model_lock = threading.Lock(), threading.Lock()
        self._closed = False
        self._cleanup = ExitStack()
        try:
            self._open(settings, on_alert)
        except BaseException:
            self._cleanup.close()
            raise

    def _open(self, settings: Settings, on_alert: Callable[[str], object] | None) -> None:
        store, key = None, (settings.secret or secrets.token_urlsafe(32)).encode()
        if settings.state:
            store, key = self._cleanup.enter_context(open_state(settings))
        self._inspector = None
        if settings.model:
            from dejavox.inspection import Inspector

            self._inspector = Inspector(settings, key)
        formatter = Formatter(settings, key)

        def publish(finding: Finding) -> None:
            if on_alert:
                on_alert(formatter(finding).decode())

        self._fingerprinter = Fingerprinter(settings.rules, key)
        self._stages = Embedded(settings.rules, publish, store, settings.allow)
        self._cleanup.callback(lambda: self._stages.finish(now_ms()))

    def check(self, query: Query) -> Verdict:
        """Bad audio raises nothing: its verdict is `rejected`, with the cause as `reason`."""
        if not query.id:
            query = msgspec.structs.replace(query, id=str(uuid.uuid4()))
        fingerprint, samples = self._fingerprinter.examine(query, Position("api"), now_ms())
        if self._inspector:
            with self._model_lock:
                (fingerprint,) = self._inspector([(fingerprint, samples)])
        with self._lock:
            if self._closed:
                raise DejavoxError("This Detector has been closed.")
            return self._stages.check(fingerprint, now_ms())

    @property
    def allowed(self) -> dict[str, int]:
        """How many queries each entry of the allow-list has spared."""
        with self._lock:
            return dict(self._stages.allowed)

    def close(self) -> None:
        """Release the state folder. Without one, this closes every open finding."""
        with self._lock:
            self._closed = True
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
