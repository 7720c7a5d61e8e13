"""Read-only checks of the Kafka cluster, as a worker would find it."""

from collections.abc import Sequence
from dataclasses import dataclass

from aiokafka import ConsumerRecord

from dejavox.errors import DejavoxError
from dejavox.settings import Settings
from dejavox_streams.client import connection, rights
from dejavox_streams.deployment import facts
from dejavox_streams.provisioning import new_topics
from dejavox_streams.provisioning.survey import survey_topics
from dejavox_streams.topics import Topics


@dataclass(frozen=True)
class TopicReport:
    problems: list[str]
    notes: Sequence[str] = ()
    self_mending: bool = False
    """Whether the only problems are missing topics that a worker would be allowed to create."""
    is_denied: bool = False


async def check_topics(settings: Settings) -> TopicReport:
    topics = Topics(settings)
    groups = list(topics.groups if settings.model else topics.groups[:1])
    async with connection.admin(settings) as admin:
        if lacking := await rights.lacking(admin, topics.plan(1, 1), groups):
            return TopicReport([f"This user lacks {right}." for right in lacking], is_denied=True)
        found = await survey_topics(admin, settings, await facts.read(settings))
        faults, risks, notes = found.judgement
        missing = [f"The topic {topic.name} does not exist." for topic in found.missing]
        problems = missing + found.wrong_partitions + faults + risks
        if problems != missing or not missing:
            return TopicReport(problems, notes)
        try:
            _, reasons = await new_topics.propose(admin, found.missing, settings)
        except DejavoxError as error:
            return TopicReport(problems, [*notes, str(error)])
        return TopicReport(problems, notes + reasons, self_mending=True)


async def latest_queries(settings: Settings, count: int) -> list[ConsumerRecord]:
    """Read up to `count` of the newest records on the queries topic, skipping tombstones."""
    async with connection.reader(settings, settings.topic) as consumer:
        partitions = list(consumer.assignment())
        starts = await consumer.beginning_offsets(partitions)
        ends = await consumer.end_offsets(partitions)
        share = count // max(sum(ends[tp] > starts[tp] for tp in partitions), 1) + 1
        for tp in partitions:
            # In transactions, every other offset may be a marker.
            consumer.seek(tp, max(starts[tp], ends[tp] - 2 * share))
        records = [r async for r in connection.until_end(consumer) if r.value is not None]
    return sorted(records, key=lambda record: record.timestamp or 0)[-count:]


async def count_brokers(settings: Settings) -> int:
    async with connection.admin(settings) as admin:
        return len((await admin.describe_cluster())["brokers"])
