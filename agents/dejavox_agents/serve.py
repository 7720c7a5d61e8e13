"""Puts the agents in a worker, and runs it until it is told to stop."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing

from dejavox.alerts import Formatter
from dejavox.detect.cluster import warm_up
from dejavox.intake import Intake
from dejavox.settings import Settings
from dejavox_agents import campaign, cluster, fingerprint
from dejavox_streams import startup
from dejavox_streams.delivery import leave_within
from dejavox_streams.health import Health
from dejavox_streams.worker import Worker

log = logging.getLogger("dejavox")


async def serve(settings: Settings) -> None:
    health = Health()
    if settings.listen:
        health.serve(settings.listen)
    # Until the worker has joined its group there is nothing to finish, and a signal just ends it.
    _on_signal(lambda: leave_within(0))
    deployment, secret = await startup.join_deployment(settings, health)
    with ExitStack() as stack:
        folder = stack.enter_context(closing(startup.claim_folder(settings, deployment)))
        log.info(
            "Profile %s, window %s, state in %s.", settings.profile, settings.window, folder.path
        )
        intake = stack.enter_context(closing(Intake(settings, secret)))
        await asyncio.to_thread(warm_up, settings.rules)
        await asyncio.to_thread(intake.wait_until_ready)

        worker = Worker(settings.name, settings, deployment, health)
        fingerprint.attach(worker, intake)
        cluster.attach(worker, folder.private("buckets"))
        campaign.attach(worker, folder.private("campaigns"), Formatter(settings, secret))

        stop = asyncio.Event()
        _on_signal(stop.set)
        await worker.run(stop)
    log.info("Stopped.")


def _on_signal(callback: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, callback)
