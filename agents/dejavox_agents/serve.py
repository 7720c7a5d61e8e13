"""Puts the agents in their workers, and runs them until the process is told to stop."""

import asyncio
import logging
import signal
import sys
from contextlib import closing

from dejavox.alerts import Formatter
from dejavox.runtime.allowlist import AllowList
from dejavox.runtime.decoder_process import DecoderProcess
from dejavox.runtime.topology import Topology
from dejavox.settings import Settings
from dejavox.stages.cluster.stage import warm_up
from dejavox.state.deployment import Deployment
from dejavox_agents import campaign, cluster, fingerprint, oneshot
from dejavox_streams import startup
from dejavox_streams.exits import exit_or_restart, exit_within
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
        exit_within(_STOP_WITHIN_S if health.has_been_ready else 0)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    deployment, secret = await startup.join_deployment(settings, health)
    topology = Topology(
        settings.rules, allow_list, deployment.partitions, deployment.campaign_partitions
    )
    groups = []
    if settings.role != "distortion":
        groups.append(_run_probing(settings, deployment, topology, secret, health, stop))
    if settings.role != "probing" and settings.model:
        # Beside the probing agents, a slow model must not make the process look unwell.
        own_health = health if settings.role == "distortion" else Health()
        groups.append(_run_one_shot(settings, topology, secret, own_health, stop))
    try:
        await asyncio.gather(*groups)
    except Exception as error:
        exit_or_restart(error)
    log.info("Stopped.")


async def _run_probing(
    settings: Settings,
    deployment: Deployment,
    topology: Topology,
    secret: bytes,
    health: Health,
    stop: asyncio.Event,
) -> None:
    with (
        closing(startup.claim_folder(settings, deployment)) as folder,
        closing(DecoderProcess(settings, secret)) as decoder,
    ):
        log.info(
            "Profile %s, window %s, state in %s.", settings.profile, settings.window, folder.path
        )
        await asyncio.to_thread(warm_up, settings.rules)
        await asyncio.to_thread(decoder.wait_until_ready)
        worker = Worker(settings.name, settings, topology, Formatter(settings, secret), health)
        fingerprint.attach(worker, decoder)
        cluster.attach(worker, folder.private("buckets"))
        campaign.attach(worker, folder.private("campaigns"))
        await worker.run(stop)


async def _run_one_shot(
    settings: Settings, topology: Topology, secret: bytes, health: Health, stop: asyncio.Event
) -> None:
    with closing(DecoderProcess(settings, secret, one_shot=True)) as decoder:
        await asyncio.to_thread(decoder.wait_until_ready)
        group, formatter = f"{settings.name}.distortion", Formatter(settings, secret)
        worker = Worker(group, settings, topology, formatter, health, oneshot.BATCH_RECORDS)
        oneshot.attach(worker, decoder)
        await worker.run(stop)
