"""Makes the cluster ready before Faust starts, whose own topic creation can hang."""

import asyncio
import logging
import math
from contextlib import suppress
from dataclasses import dataclass

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAlreadyExistsError, for_code

from dejavox.errors import DejavoxError
from dejavox.settings import Settings
from dejavox.state.deployment import Deployment
from dejavox_streams import connection, rights
from dejavox_streams.topics import DEFAULT_PARTITIONS, Topic, Topics

log = logging.getLogger("dejavox")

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
    kept_longer: list[str]
    """Those of them whose retention would become shorter."""
    problems: list[str]


async def create_topics(
    settings: Settings, known: Deployment | None, *, may_shorten: bool = False
) -> list[Topic]:
    """Create what is missing, and bring retention into line with the window.

    Shortening it would delete history, so once there is any, that takes `may_shorten`.
    """
    async with connection.admin(settings) as admin:
        found = await survey(admin, settings, known)
        if found.missing:
            await _create(admin, [t for t in found.missing if not t.needed_for], settings)
            with suppress(DejavoxError):  # `unusable_topics` reports these.
                await _create(admin, [t for t in found.missing if t.needed_for], settings)
            found = await survey(admin, settings, known)
        if found.wrong_partitions:
            raise DejavoxError(
                f"{' '.join(found.wrong_partitions)} Stored keys would be looked for in the wrong "
                f"partitions. To begin a fresh history, {START_AFRESH}."
            )
        to_alter = found.wrong_config
        if known and found.kept_longer and not may_shorten:
            advice = (
                f"The private topics keep records for longer than a window of {settings.window} "
                f"needs. If that is the right window, `dejavox topics change` shortens that."
            )
            if "window" not in known.shared:  # The topics are the only record of format 1's.
                raise DejavoxError(f"{advice} Otherwise, give the window that they were made for.")
            log.warning(advice)
            to_alter = {name: c for name, c in to_alter.items() if name not in found.kept_longer}
        if to_alter:
            resources = [ConfigResource(ConfigResourceType.TOPIC, *t) for t in to_alter.items()]
            answers = await admin.alter_configs(resources)
            if any(code for answer in answers for code, *_ in answer.resources):
                raise DejavoxError(
                    f"{' '.join(found.problems)} This user may not change that: have an "
                    f"administrator run `dejavox topics change` with the same settings."
                )
        return found.plan


async def unusable_topics(settings: Settings) -> list[str]:
    """The optional topics that are missing, or that this user lacks a right on. Each is logged."""
    unusable = []
    async with connection.admin(settings) as admin:
        counts = await connection.partition_counts(admin)
        for topic in (topic for topic in Topics(settings).plan(1, 1) if topic.needed_for):
            if topic.name not in counts or await rights.lacking(admin, [topic], []):
                unusable.append(topic.name)
                log.warning(
                    "`dejavox %s` will not work until the topic %s is set up as `dejavox topics` "
                    "shows, and the workers are restarted.",
                    *(topic.needed_for, topic.name),
                )
    return unusable


async def count_workers(settings: Settings, group: str) -> int:
    async with connection.admin(settings) as admin:
        (answer,) = await admin.describe_consumer_groups([group])
    (description,) = answer.to_object()["groups"]
    return len(description["members"])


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
    wrong_config, kept_longer = {}, []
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
                if _retention_ms(actual) > _retention_ms(wanted):
                    kept_longer.append(name)
                problems += [
                    f"The topic {name} has {key}={actual.get(key)}, and must have {wanted[key]}."
                    for key in differing
                ]
    return Survey(plan, missing, wrong_partitions, wrong_config, kept_longer, problems)


def _retention_ms(config: dict[str, str]) -> float:
    return math.inf if config["retention.ms"] == "-1" else int(config["retention.ms"])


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
    if topics:
        await ask_to_create(admin, topics, settings)
    for _ in range(100):
        if {topic.name for topic in topics} <= (await connection.partition_counts(admin)).keys():
            return
        await asyncio.sleep(0.1)
    raise connection.Unreachable("The new topics have not reached every broker yet.")
