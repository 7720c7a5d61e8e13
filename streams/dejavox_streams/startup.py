"""What a worker settles before it joins the group: its broker, its history and its folder."""

import asyncio
import itertools
import logging
from pathlib import Path

import platformdirs

from dejavox.deployment import Deployment
from dejavox.errors import DejavoxError
from dejavox.settings import Settings
from dejavox.state.folder import FolderInUse, StateFolder
from dejavox_streams import provision
from dejavox_streams.connection import Unreachable
from dejavox_streams.health import Health

log = logging.getLogger("dejavox")


async def join_deployment(settings: Settings, health: Health) -> tuple[Deployment, bytes]:
    """Waits for as long as the broker is away."""
    for attempt in itertools.count():
        try:
            return await provision.prepare(settings)
        except Unreachable as error:
            if attempt % 15 == 0:
                log.warning("%s. Waiting for it.", error)
            health.progressed()  # A restart would not bring the broker back.
            await asyncio.sleep(1)
    raise AssertionError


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
