"""`dejavox serve` under load. The clients, and any broker and worker, share the machine with it."""

import asyncio
import time
from collections import Counter

import aiohttp
import numpy as np

from benchmarks import clips, kafka
from benchmarks.measure import Row
from dejavox.runtime.decoders import usable_cores
from dejavox.settings import Settings
from tests.serve.server import Server

_CLIENTS = 16
_WARM_UP = 40
_FLAGS = ("--jobs", min(usable_cores(), 4), "--deadline-ms", Settings().deadline_ms)


def serve(scratch, scale):
    bodies = list(clips.records(_WARM_UP + int(6_000 * scale)))
    with Server(scratch, *_FLAGS, "--state", scratch / "state") as server:
        yield from _rows("`serve`, embedded", server.ready(), bodies)
    with kafka.cluster(scratch) as new:
        deployment = new()
        kafka.start(deployment).ready()
        flags = ("--broker", deployment.broker.address, "--name", deployment.name)
        with Server(scratch, *_FLAGS, *flags) as server:
            yield from _rows("`serve` and one worker", server.ready(), bodies)


def _rows(name, server, bodies):
    """Half of the queries find the most that it can take, and the rest come at half that rate."""
    url, half = f"http://127.0.0.1:{server.port}/v1/check", (len(bodies) + _WARM_UP) // 2
    asyncio.run(_flat_out(url, bodies[:_WARM_UP]))
    rate, verdicts = asyncio.run(_flat_out(url, bodies[_WARM_UP:half]))
    yield Row(f"{name}, queries a second", rate, "", "", f"{_CLIENTS} clients; {_told(verdicts)}")
    waits_ms, verdicts = asyncio.run(_at_random(url, bodies[half:], rate / 2))
    p50, p99 = np.percentile(waits_ms, (50, 99))
    detail = f"{rate / 2:.0f} a second; p50 {p50:.0f} ms; p99 is {p99 / p50:.1f} x p50"
    yield Row(f"{name}, p99 at half load", p99, "ms", "< 150", f"{detail}; {_told(verdicts)}")


async def _flat_out(url, bodies):
    """Only the queries that were checked count towards the rate."""
    waiting, verdicts = iter(bodies), Counter()

    async def client(session):
        for body in waiting:
            verdict = await _ask(session, url, body)
            verdicts[verdict] += 1

    async with aiohttp.ClientSession() as session:
        started = time.monotonic()
        await asyncio.gather(*(client(session) for _ in range(_CLIENTS)))
        return (len(bodies) - verdicts["unchecked"]) / (time.monotonic() - started), verdicts


async def _at_random(url, bodies, rate):
    """Arrivals are Poisson. A wait runs from when its query was due, so a stall hides nothing."""
    gaps = np.random.default_rng(0).exponential(1 / rate, len(bodies))

    async def ask(session, body, due):
        await asyncio.sleep(due - time.monotonic())
        verdict = await _ask(session, url, body)
        return 1000 * (time.monotonic() - due), verdict

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        times = time.monotonic() + 0.5 + np.cumsum(gaps)
        answers = await asyncio.gather(*map(ask, [session] * len(bodies), bodies, times))
    return [wait for wait, _ in answers], Counter(verdict for _, verdict in answers)


async def _ask(session, url, body):
    async with session.post(url, data=body) as response:
        return (await response.json())["verdict"]


def _told(verdicts):
    return ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
