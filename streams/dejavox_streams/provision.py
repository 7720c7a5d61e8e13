"""Makes the cluster ready before Faust starts, whose own topic creation can hang."""

import asyncio
from dataclasses import dataclass

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAlreadyExistsError, for_code

from dejavox.errors import DejavoxError
from dejavox.settings import Settings
from dejavox.state.deployment import Deployment
from dejavox_streams import connection
from dejavox_streams.topics import DEFAULT_PARTITIONS, Topic, Topics

START_AFRESH = "give this deployment a new --name, and a new --state folder"

_SET_ON_THE_TOPIC = 1


@dataclass(frozen=True)
class Survey:
    """How the cluster's topics differ from the plan."""

    plan: list[Topic]
    missing: list[Topic]
    wrong_partitions: list[str]
    wrong_config: dict[str, dict[str, str]]
    """For each topic, what its whole configuration should become."""
    problems: list[str]


async def prepare(settings: Settings) -> tuple[Deployment, bytes]:
    """The deployment's facts and secret, once its topics exist. Nothing changes on a mismatch."""
    where = f"the topic {Topics(settings).deployment}"
    if known := await read_deployment(settings):
        known.secret_for(settings, where, START_AFRESH)
    plan = await create_topics(settings, known)
    if known is None or known != known.migrated():
        sizes, topics = {topic.name: topic.partitions for topic in plan}, Topics(settings)
        offered = known or Deployment.new(settings, sizes[topics.postings], sizes[topics.matches])
        async with connection.producer(settings) as producer:
            await producer.send_and_wait(
                topics.deployment, offered.migrated().to_json(), partition=0
            )
        known = await read_deployment(settings)
        assert known
    return known, known.secret_for(settings, where, START_AFRESH)


async def read_deployment(settings: Settings) -> Deployment | None:
    name = Topics(settings).deployment
    async with connection.admin(settings) as admin:
        if name not in await connection.partition_counts(admin):
            return None
    async with connection.reader(settings, name) as consumer:
        records = [r async for r in connection.until_end(consumer, TopicPartition(name, 0))]
    offers = [Deployment.parse(record.value or b"", f"The topic {name}") for record in records]
    # Workers that start together each offer their facts, and the first wins. A migration then adds
    # the same history again, with a later format.
    return next((facts for facts in reversed(offers) if facts.history == offers[0].history), None)


async def create_topics(settings: Settings, known: Deployment | None) -> list[Topic]:
    """Create what is missing, and bring retention into line with the window."""
    async with connection.admin(settings) as admin:
        found = await survey(admin, settings, known)
        if found.missing:
            await _create(admin, found.missing, settings)
            found = await survey(admin, settings, known)
        if found.wrong_partitions:
            raise DejavoxError(
                f"{' '.join(found.wrong_partitions)} Stored keys would be looked for in the wrong "
                f"partitions. To begin a fresh history, {START_AFRESH}."
            )
        if found.wrong_config:
            resources = [
                ConfigResource(ConfigResourceType.TOPIC, name, config)
                for name, config in found.wrong_config.items()
            ]
            answers = await admin.alter_configs(resources)
            if any(code for answer in answers for code, *_ in answer.resources):
                raise DejavoxError(
                    f"{' '.join(found.problems)} This user may not change that: have an "
                    f"administrator run `dejavox topics create` with the same settings."
                )
        return found.plan


async def create_queries_topic(settings: Settings) -> None:
    queries = Topics(settings).plan(settings.partitions or DEFAULT_PARTITIONS, 1)[0]
    async with connection.admin(settings) as admin:
        if queries.name not in await connection.partition_counts(admin):
            await _create(admin, [queries], settings)


async def survey(
    admin: AIOKafkaAdminClient, settings: Settings, known: Deployment | None
) -> Survey:
    topics, counts = Topics(settings), await connection.partition_counts(admin)
    plan = topics.plan(
        settings.partitions
        or (known.partitions if known else counts.get(topics.postings, DEFAULT_PARTITIONS)),
        settings.campaign_partitions
        or (known.campaign_partitions if known else counts.get(topics.matches, 1)),
    )
    missing = [topic for topic in plan if topic.name not in counts]
    private = {topic.name: topic for topic in plan if topic.private and topic.name in counts}
    stored = (
        {topics.postings: known.partitions, topics.matches: known.campaign_partitions}
        if known
        else {}
    )
    wrong_partitions = [
        f"The topic {name} has {counts[name]} partitions, and must have {expected}."
        for name, topic in private.items()
        for expected in {topic.partitions, stored.get(name, topic.partitions)}
        if counts[name] != expected
    ]
    problems = [f"The topic {topic.name} does not exist." for topic in missing] + wrong_partitions
    wrong_config = {}
    resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in private]
    for answer in await admin.describe_configs(resources):
        for code, _, _, name, entries in answer.resources:
            if code:
                raise for_code(code)(f"{name} (DescribeConfigs)")
            actual, wanted = {key: value for key, value, *_ in entries}, private[name].config
            if differing := [key for key in wanted if actual.get(key) != wanted[key]]:
                # The request replaces all that is set on the topic, so the rest is sent back too.
                kept = {e[0]: e[1] for e in entries if e[3] == _SET_ON_THE_TOPIC}
                wrong_config[name] = kept | wanted
                problems += [
                    f"The topic {name} has {key}={actual.get(key)}, and must have {wanted[key]}."
                    for key in differing
                ]
    return Survey(plan, missing, wrong_partitions, wrong_config, problems)


def durability(settings: Settings, brokers: int) -> tuple[int, dict[str, str]]:
    """The replication factor, and the configuration that goes with it."""
    replication = settings.replication or min(3, brokers)
    return replication, {"min.insync.replicas": str(2 if replication >= 3 else 1)}


async def ask_to_create(
    admin: AIOKafkaAdminClient, topics: list[Topic], settings: Settings, *, dry_run: bool = False
) -> None:
    replication, config = durability(settings, len((await admin.describe_cluster())["brokers"]))
    answer = await admin.create_topics(
        [
            NewTopic(t.name, t.partitions, replication, topic_configs=config | t.config)
            for t in topics
        ],
        validate_only=dry_run,
    )
    for name, code, message in answer.topic_errors:
        if code and for_code(code) is not TopicAlreadyExistsError:
            if for_code(code).retriable:
                raise for_code(code)(message)
            raise DejavoxError(
                f"The topic {name} does not exist, or this user may not see it, and it could not "
                f"be created ({message}). `dejavox topics` shows what an administrator must set up."
            )


async def _create(admin: AIOKafkaAdminClient, topics: list[Topic], settings: Settings) -> None:
    await ask_to_create(admin, topics, settings)
    for _ in range(100):
        if {topic.name for topic in topics} <= (await connection.partition_counts(admin)).keys():
            return
        await asyncio.sleep(0.1)
    raise connection.Unreachable("The new topics have not reached every broker yet.")
