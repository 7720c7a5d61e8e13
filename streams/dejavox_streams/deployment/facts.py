"""The deployment topic: the facts that every worker must agree with before it joins the group.

Workers that start together each offer their facts, and the first record wins. A migration, or a
change of shared settings, then adds a record with the same history.
"""

import asyncio
import logging
import math

from aiokafka import TopicPartition
from msgspec.structs import replace

from dejavox.errors import DejavoxError
from dejavox.settings import Settings
from dejavox.state.deployment import Deployment, History
from dejavox_schemas.internal import FORMAT
from dejavox_streams.client import connection
from dejavox_streams.deployment import shared_settings
from dejavox_streams.deployment.upgrading import upgrade
from dejavox_streams.provisioning import provision
from dejavox_streams.provisioning.survey import Survey, survey_topics
from dejavox_streams.provisioning.topic_policy import retention_ms
from dejavox_streams.topics import Topics

log = logging.getLogger("dejavox")

# A worker that was killed stays in the group for up to 8 s.
_LEAVING_S = 10
# How many times the facts are rewritten in each retention period, so that a few writes may fail.
_RENEWALS = 8


async def join(settings: Settings) -> History:
    """Prepare the topics and the deployment's facts for this worker, and open the history.

    If the worker's settings differ and the deployment cannot adopt them, this raises and changes
    nothing.
    """
    offers = await _read_offers(settings)
    if not offers:
        Deployment.new(settings)  # This refuses a short secret before any topic is made.
        found, topics = await provision.create_topics(settings, None), Topics(settings)
        sizes = {topic.name: topic.partitions for topic in found.plan}
        facts = Deployment.new(settings, sizes[topics.postings], sizes[topics.matches])
        await _write(settings, replace(facts, shared=shared_settings.of(settings)))
        offers = await _read_offers(settings)
    history = _unlock(offers, settings)
    facts = history.facts
    if facts.format < FORMAT:
        require_agreement(settings, facts, only="window")
        await _write(settings, await upgrade(settings, history))
        log.info("The deployment's state now has format %d.", FORMAT)
    elif differing := shared_settings.differences(settings, facts.shared):
        await _adopt(settings, facts, differing)
    else:
        await provision.create_topics(_with_window(settings, facts), facts)
        return history
    return await join(settings)


async def read(settings: Settings) -> Deployment | None:
    """Read the latest facts. Without the secret, there is no telling who wrote them."""
    offers = await _read_offers(settings)
    return offers[-1] if offers else None


async def unlock(settings: Settings) -> History:
    """Open the history of a deployment that a worker has started."""
    offers = await _read_offers(settings)
    if not offers:
        raise DejavoxError(
            f"There is no deployment called {settings.name}. Check --name, or start a worker."
        )
    return _unlock(offers, settings)


async def survey(settings: Settings, facts: Deployment) -> Survey:
    async with connection.admin(settings) as admin:
        return await survey_topics(admin, _with_window(settings, facts), facts)


async def keep_alive(settings: Settings, found: Survey) -> None:
    """Write the facts again long before they expire, if the cluster limits their retention."""
    kept_ms = retention_ms({"retention.ms": "-1"} | found.actual[Topics(settings).deployment])
    while kept_ms < math.inf:
        try:
            await _write(settings, (await unlock(settings)).facts)
        except DejavoxError as error:
            log.warning("The deployment's facts were not written again. %s", error)
        await asyncio.sleep(kept_ms / 1000 / _RENEWALS)


async def change(settings: Settings) -> list[str]:
    """Record these shared settings, set retention from their window, and describe each change."""
    facts = await read(settings)
    (await provision.create_topics(settings, facts, may_shorten=True)).log()
    if facts is None or facts.format == 1:  # Format 1 recorded no settings.
        return []
    shared = shared_settings.of(settings)
    await _write(settings, replace(facts, shared=shared))
    changed = (name for name in shared if facts.shared.get(name) != shared[name])
    return [f"{name} was {facts.shared.get(name)}, and is now {shared[name]}" for name in changed]


def require_agreement(settings: Settings, facts: Deployment, *, only: str | None = None) -> None:
    differing = shared_settings.differences(settings, facts.shared)
    if clauses := [clause for name, clause in differing.items() if only in (None, name)]:
        raise DejavoxError(
            f"These settings are not the ones that the deployment {settings.name} runs with: "
            f"{'; '.join(clauses)}. Correct them or, to change them for every worker, run "
            f"`dejavox topics change` with the new settings and then restart the workers."
        )


async def _adopt(settings: Settings, facts: Deployment, differing: dict[str, str]) -> None:
    """Record this worker's settings, if no other worker is running and the window is the same."""
    require_agreement(settings, facts, only="window")
    if settings.role == "distortion" or await _workers_after_a_while(settings):
        require_agreement(settings, facts)
    log.warning("The deployment takes this worker's settings: %s.", "; ".join(differing.values()))
    await _write(settings, replace(facts, shared=shared_settings.of(settings)))


def _unlock(offers: list[Deployment], settings: Settings) -> History:
    """Open the history that the offers describe.

    Only the first upgrade to each format counts, and only if it was made with the secret.
    """
    where = f"the topic {Topics(settings).deployment}"
    history = offers[0].unlock(settings, where, provision.START_AFRESH)
    facts = offers[0]
    for offer in offers:
        if offer.format > facts.format and history.is_proved(offer):
            facts = offer
    return history._replace(facts=replace(facts, shared=offers[-1].shared))


def _with_window(settings: Settings, facts: Deployment) -> Settings:
    """Take the window from the facts, since a distortion-only worker need not be given it."""
    return replace(settings, window=facts.shared.get("window", settings.window))


async def _workers_after_a_while(settings: Settings) -> int:
    for _ in range(_LEAVING_S):
        if not await provision.count_workers(settings, settings.name):
            break
        await asyncio.sleep(1)
    return await provision.count_workers(settings, settings.name)


async def _read_offers(settings: Settings) -> list[Deployment]:
    name = Topics(settings).deployment
    async with connection.admin(settings) as admin:
        if name not in await connection.partition_counts(admin):
            return []
    async with connection.reader(settings, name) as consumer:
        records = [r async for r in connection.until_end(consumer, TopicPartition(name, 0))]
    offers = [Deployment.parse(record.value or b"", f"The topic {name}") for record in records]
    return [facts for facts in offers if facts.history == offers[0].history]


async def _write(settings: Settings, facts: Deployment) -> None:
    async with connection.producer(settings) as producer:
        await producer.send_and_wait(Topics(settings).deployment, facts.to_json(), partition=0)
