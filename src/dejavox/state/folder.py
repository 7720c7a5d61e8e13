"""A folder of state: private to its user, held by one process, and tied to one history."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import filelock

from dejavox.errors import DejavoxError
from dejavox.settings import Settings
from dejavox.state.deployment import Deployment
from dejavox.state.rocks import RocksStore


class FolderInUse(DejavoxError):
    pass


class StateFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path = path
        self._facts = path / "deployment.json"
        self._lock = filelock.FileLock(path / "lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FolderInUse(
                f"Another process is writing to {path}. Wait for it, or use another folder."
            ) from None

    def deployment(self, if_new: Deployment) -> Deployment:
        """The folder's facts. Older ones are migrated, and an earlier release then refuses them."""
        stored = None
        if self._facts.exists():
            stored = Deployment.parse(self._facts.read_bytes(), str(self._facts))
        facts = (stored or if_new).migrated()
        if facts != stored:
            draft = self._facts.with_suffix(".tmp")
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(facts.to_json())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._facts)
        return facts

    def private(self, name: str) -> Path:
        """A folder for fingerprints. The user's own folder may be one that others can read."""
        (self.path / name).mkdir(mode=0o700, exist_ok=True)
        return self.path / name

    def close(self) -> None:
        self._lock.release()


@contextmanager
def open_state(settings: Settings) -> Iterator[tuple[RocksStore, bytes]]:
    """The store and the secret of an embedded run's `state` folder."""
    assert settings.state
    with closing(StateFolder(Path(settings.state))) as folder:
        secret = folder.deployment(if_new=Deployment.new(settings)).secret_for(
            settings, settings.state, "delete that folder or name another with --state"
        )
        with closing(RocksStore(folder.private("rows"))) as store:
            yield store, secret
