"""What a worker settles before it joins the group: its broker, its history and its folder."""

import asyncio
import itertools
import logging
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import platformdirs

from dejavox.errors import DejavoxError
from dejavox.ingest.files import now_ms
from dejavox.runtime import expiry
from dejavox.settings import Settings
from dejavox.state.deployment import Deployment
from dejavox.state.folder import FolderInUse, StateFolder
from dejavox.state.rocks import RocksStore
from dejavox_streams import provision
from dejavox_streams.connection import Unreachable
from dejavox_streams.health import Health

log = logging.getLogger("dejavox")


async def join_deployment(settings: Settings, health: Health) -> tuple[Deployment, bytes]:
    """Waits for as long as the broker is away, and meanwhile deletes what expires on this disk."""
    expiring: asyncio.Task[None] | None = None
    try:
        for attempt in itertools.count():
            try:
                return await provision.prepare(settings)
            except Unreachable as error:
                if attempt % 15 == 0:
                    log.warning("%s. Waiting for it.", error)
                health.progressed()  # A restart would not bring the broker back.
                expiring = expiring or asyncio.create_task(_keep_expiring(settings))
                await asyncio.sleep(1)
    finally:
        if expiring:
            expiring.cancel()
            with suppress(asyncio.CancelledError):
                await expiring
    raise AssertionError


async def _keep_expiring(settings: Settings) -> None:
    """Sweep the folders that this worker may come to use.

    Only the broker knows which history is this deployment's. So each folder's rows expire by the
    window that it was last used with, and not by this worker's.
    """
    roots = [Path(settings.state)] if settings.state else _default_roots(settings)
    with ExitStack() as stack:
        stores = [
            RocksStore(path)
            for root in roots
            if (folder := _first_free_folder(root, stack))
            for path in folder.path.glob("*/*")
            if path.name.isdecimal()
        ]
        for store in stores:
            stack.callback(store.close, finish_purge=False)
        while stores:
            behind = [expiry.expire_slice(store, settings.rules, now_ms()) for store in stores]
            await asyncio.sleep(0.001 if any(behind) else 1)


def _default_roots(settings: Settings) -> list[Path]:
    return list(platformdirs.user_state_path("dejavox").glob(f"{settings.name}-{'?' * 16}"))


def _first_free_folder(root: Path, stack: ExitStack) -> StateFolder | None:
    for path in sorted(root.glob("worker-*")):
        with suppress(FolderInUse):
            return stack.enter_context(closing(StateFolder(path)))
    return None


def claim_folder(settings: Settings, deployment: Deployment) -> StateFolder:
    """The first numbered folder that no other worker holds, so that workers can share a disk."""
    default = platformdirs.user_state_path("dejavox") / f"{settings.name}-{deployment.history}"
    root = Path(settings.state) if settings.state else default
    for number in itertools.count():
        try:
            folder = StateFolder(root / f"worker-{number}")
        except FolderInUse:
            continue
        local = folder.deployment(if_new=deployment.without_secret())
        if local.history != deployment.history:
            raise DejavoxError(
                f"{folder.path} holds another history than this cluster's {settings.name}: its "
                f"secret, settings or topics were different. To go on with the cluster's, or to "
                f"begin a fresh history, delete that folder or name another with --state."
            )
        return folder
    raise AssertionError
