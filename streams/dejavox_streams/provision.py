"""Makes the cluster ready before Faust starts, whose own topic creation can hang."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    IncompatibleBrokerVersion,
    InvalidConfigurationError,
    InvalidRequestError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    for_code,
)

from dejavox.errors import DejavoxError
from dejavox.settings import Settings
from dejavox.state.deployment import Deployment
from dejavox_streams import connection, rights, topic_policy
from dejavox_streams.topic_policy import Config, Judgement, retention_ms
from dejavox_streams.topics import DEFAULT_PARTITIONS, Topic, Topics

log = logging.getLogger("dejavox")

START_AFRESH = "give this deployment a new --name, and a new --state folder"

_SET_ON_THE_TOPIC = 1
_POLICY_ERRORS = (PolicyViolationError, InvalidConfigurationError, InvalidRequestError)


@dataclass(frozen=True)
class Survey:
    """The cluster's topics, beside the plan."""

    plan: list[Topic]
    missing: list[Topic]
    wrong_partitions: list[str]
    actual: dict[str, Config]
    """The whole configuration of each private topic that exists."""
    own: dict[str, Config]
    """The part of that which is set on the topic itself."""

    @property
    def judgement(self) -> Judgement:
        each = [topic_policy.judge(t, self.actual[t.name]) for t in self.existing]
        return Judgement(*([line for one in each for line in one[part]] for part in range(3)))

    def log(self) -> None:
        """Say how long data really stays, wherever that is not as planned."""
        for line in (*self.judgement.risks, *self.judgement.notes):
            log.warning("%s", line)

    @property
    def message_bytes(self) -> float:
        """The largest record that every private topic takes."""
        return min(float(c.get("max.message.bytes", "inf")) for c in self.actual.values())

    @property
    def existing(self) -> list[Topic]:
        return [topic for topic in self.plan if topic.name in self.actual]


async def create_topics(
    settings: Settings, known: Deployment | None, *, may_shorten: bool = False
) -> Survey:
    """Create what is missing, and bring retention as near to the window as the cluster allows.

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
        reasons, is_denied = [], False
        for topic in found.existing:
            actual = found.actual[topic.name]
            wanted = {
                k: value for k, value in topic.config.items() if actual.get(k, value) != value
            }
            is_longer = retention_ms(topic.config | actual) > retention_ms(topic.config)
            if known and is_longer and not may_shorten:
                if "window" not in known.shared:  # The topics are the only record of format 1's.
                    raise DejavoxError(
                        f"The private topics keep records for longer than a window of "
                        f"{settings.window} needs. If that is the right window, `dejavox topics "
                        f"change` shortens that. Otherwise, give the one that they were made for."
                    )
                del wanted["retention.ms"]
            try:
                # A request replaces all that is set on the topic, so the rest is sent back too.
                alter = partial(_alter, admin, topic.name)
                settled = await topic_policy.settle(wanted, found.own[topic.name], alter, actual)
            except TopicAuthorizationFailedError:
                is_denied = True
            else:
                actual |= settled.config
                reasons += settled.reasons
        faults, risks, _ = found.judgement
        if is_denied and (faults or risks or may_shorten):
            raise DejavoxError(
                f"{' '.join(faults + risks)} This user may not change the private topics: have an "
                f"administrator run `dejavox topics change` with the same settings.".strip()
            )
        _log_refusals(reasons)
        if faults:
            raise DejavoxError(" ".join([*faults, *dict.fromkeys(reasons)]))
        return found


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
    actual, own = {}, {}
    resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in private]
    for answer in await admin.describe_configs(resources):
        for code, _, _, name, entries in answer.resources:
            if code:
                raise for_code(code)(f"{name} (DescribeConfigs)")
            actual[name] = {key: value for key, value, *_ in entries if value is not None}
            own[name] = {e[0]: e[1] for e in entries if e[3] == _SET_ON_THE_TOPIC}
    return Survey(plan, missing, wrong_partitions, actual, own)


def durability(settings: Settings, brokers: int) -> tuple[int, dict[str, str]]:
    """The replication factor, and the configuration that goes with it."""
    replication = settings.replication or min(3, brokers)
    return replication, {"min.insync.replicas": str(2 if replication >= 3 else 1)}


async def propose(
    admin: AIOKafkaAdminClient, topics: list[Topic], settings: Settings
) -> tuple[list[NewTopic], list[str]]:
    """The topics as the cluster would take them, and its reasons for what it would not take."""
    replication, durable = durability(settings, len((await admin.describe_cluster())["brokers"]))
    proposed, reasons = [], list[str]()
    for topic in topics:
        shaped = partial(NewTopic, topic.name, topic.partitions, replication)

        async def attempt(config: Config, shaped: Callable[..., NewTopic] = shaped) -> str | None:
            return await _ask_to_create(admin, [shaped(topic_configs=config)], dry_run=True)

        wanted = topic.config | durable
        if reason := await attempt(wanted):
            # A policy may insist on a retention, and refuse a topic that leaves it to the default.
            periods = topic_policy.choices("retention.ms", wanted.get("retention.ms", "-1"))
            for base in ({}, *({"retention.ms": period} for period in periods)):
                if await attempt(base) is None:
                    break
            else:
                raise _not_created(topic.name, reason)
            wanted, refused = await topic_policy.settle(wanted, base, attempt)
            reasons += refused
        proposed.append(shaped(topic_configs=wanted))
    return proposed, list(dict.fromkeys(reasons))


async def _ask_to_create(
    admin: AIOKafkaAdminClient, topics: list[NewTopic], *, dry_run: bool = False
) -> str | None:
    """Returns the broker's reason, if a policy refuses."""
    answer = await admin.create_topics(topics, validate_only=dry_run)
    for name, code, message in answer.topic_errors:
        if code and for_code(code) is not TopicAlreadyExistsError:
            if for_code(code).retriable:
                raise for_code(code)(message)
            if dry_run and for_code(code) in _POLICY_ERRORS:
                return str(message or for_code(code).__name__)
            raise _not_created(name, message)
    return None


async def _alter(admin: AIOKafkaAdminClient, name: str, config: Config) -> str | None:
    try:
        (answer,) = await admin.alter_configs(
            [ConfigResource(ConfigResourceType.TOPIC, name, config)]
        )
    except IncompatibleBrokerVersion:
        return "This cluster takes no request to alter a topic."
    ((code, message, *_),) = answer.resources
    if code and (for_code(code).retriable or for_code(code) is TopicAuthorizationFailedError):
        raise for_code(code)(message)
    return str(message or for_code(code).__name__) if code else None


def _not_created(name: str, reason: str) -> DejavoxError:
    return DejavoxError(
        f"The topic {name} does not exist, or this user may not see it, and it could not be "
        f"created ({reason}). `dejavox topics` shows what an administrator must set up."
    )


def _log_refusals(reasons: list[str]) -> None:
    for reason in dict.fromkeys(reasons):
        log.warning("%s", reason)


async def _create(admin: AIOKafkaAdminClient, topics: list[Topic], settings: Settings) -> None:
    if topics:
        proposed, reasons = await propose(admin, topics, settings)
        _log_refusals(reasons)
        await _ask_to_create(admin, proposed)
    for _ in range(100):
        if {topic.name for topic in topics} <= (await connection.partition_counts(admin)).keys():
            return
        await asyncio.sleep(0.1)
    raise connection.Unreachable("The new topics have not reached every broker yet.")
