"""Puts the agents in their workers, and runs them until the process is told to stop."""

import asyncio
import logging
import signal
import sys
from contextlib import closing

from dejavox.alerts import Formatter
from dejavox.allowlist import AllowList
from dejavox.deployment import Deployment
from dejavox.detect.cluster import warm_up
from dejavox.intake import Intake
from dejavox.settings import Settings
from dejavox_agents import campaign, cluster, distortion, fingerprint
from dejavox_streams import startup
from dejavox_streams.delivery import abandon, leave_within
from dejavox_streams.health import Health
from dejavox_streams.worker import Worker

log = logging.getLogger("dejavox")

_STOP_WITHIN_S = 8


async def serve(settings: Settings) -> None:
    health, stop, allow_list = Health(), asyncio.Event(), AllowList(settings.allow)
    # The fetching and decoding threads each need the GIL briefly, and would wait 5 ms for it.
    sys.setswitchinterval(0.001)
    if settings.listen:
        health.serve(settings.listen)

    def on_signal() -> None:
        stop.set()
        # A worker that has never been ready has nothing to finish.
        leave_within(_STOP_WITHIN_S if health.has_been_ready else 0)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    deployment, secret = await startup.join_deployment(settings, health)
    groups = []
    if settings.role != "distortion":
        groups.append(_probing(settings, deployment, secret, allow_list, health, stop))
    if settings.role != "probing" and settings.model:
        # Beside the probing agents, a slow model must not make the process look unwell.
        own = health if settings.role == "distortion" else Health()
        groups.append(_distortion(settings, deployment, secret, own, stop))
    try:
        await asyncio.gather(*groups)
    except Exception as error:
        abandon(error)
    log.info("Stopped.")


async def _probing(
    settings: Settings,
    deployment: Deployment,
    secret: bytes,
    allow_list: AllowList,
    health: Health,
    stop: asyncio.Event,
) -> None:
    with (
        closing(startup.claim_folder(settings, deployment)) as folder,
        closing(Intake(settings, secret, inspect=False)) as intake,
    ):
        log.info(
            "Profile %s, window %s, state in %s.", settings.profile, settings.window, folder.path
        )
        await asyncio.to_thread(warm_up, settings.rules)
        await asyncio.to_thread(intake.wait_until_ready)
        worker = Worker(settings.name, settings, deployment, health)
        fingerprint.attach(worker, intake)
        cluster.attach(worker, folder.private("buckets"))
        campaign.attach(
            worker, folder.private("campaigns"), Formatter(settings, secret), allow_list
        )
        await worker.run(stop)


async def _distortion(
    settings: Settings, deployment: Deployment, secret: bytes, health: Health, stop: asyncio.Event
) -> None:
    with closing(Intake(settings, secret, inspect=True)) as intake:
        await asyncio.to_thread(intake.wait_until_ready)
        group = f"{settings.name}.distortion"
        worker = Worker(group, settings, deployment, health, batch_records=distortion.BATCH_RECORDS)
        distortion.attach(worker, intake)
        await worker.run(stop)
