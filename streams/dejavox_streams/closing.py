"""Closes every open finding of a deployment whose workers have stopped, before it is erased."""

from aiokafka import TopicPartition

from dejavox.alerts import Formatter
from dejavox.errors import DejavoxError
from dejavox.ingest.files import now_ms
from dejavox.runtime.allowlist import AllowList
from dejavox.runtime.partition import Partition
from dejavox.runtime.topology import Topology
from dejavox.settings import Settings
from dejavox.state.memory import MemoryStore
from dejavox_schemas.finding import Activity, Finding
from dejavox_streams import connection, provision
from dejavox_streams.topics import Topics


async def close_findings(settings: Settings, because: str) -> int:
    """Returns how many were closed. It takes the rights of a worker, and changes no topic."""
    topics, closed = Topics(settings), 0
    deployment = await provision.read_deployment(settings)
    if deployment is None:
        raise DejavoxError(f"There is no deployment called {settings.name}. Check --name.")
    await _require_stopped_workers(settings)
    secret = None
    if settings.pseudonymise:
        where = f"the topic {topics.deployment}"
        secret = deployment.secret_for(settings, where, provision.START_AFRESH)
    topology, formatter = Topology(settings.rules, AllowList(None)), Formatter(settings, secret)

    async with (
        connection.reader(settings, topics.campaigns) as consumer,
        connection.producer(settings) as producer,
    ):
        for number in range(deployment.campaign_partitions):
            partition = Partition(MemoryStore(), topology, now_ms)
            changelog = TopicPartition(topics.campaigns, number)
            async for record in connection.until_end(consumer, changelog):
                partition.restore([(record.value, record.timestamp)], record.offset)
            outputs = partition.close_findings(because)
            closed += sum(isinstance(o, Finding) and o.activity is Activity.CLOSE for o in outputs)
            # As in a checkpoint, the alerts are safe before the changelog says that they were sent.
            deliveries = [
                await producer.send(topics.of(out.stream), out.value, out.key)
                for out in topology.serialise(outputs, formatter)
            ]
            for delivery in deliveries:
                await delivery
            for value in partition.seal():
                await producer.send_and_wait(topics.campaigns, value, partition=number)
    return closed


async def _require_stopped_workers(settings: Settings) -> None:
    async with connection.admin(settings) as admin:
        (answer,) = await admin.describe_consumer_groups([settings.name])
    (description,) = answer.to_object()["groups"]
    if description["members"]:
        raise DejavoxError(
            f"{settings.name} still has running workers ({len(description['members'])}), which "
            f"would go on with their findings. Stop them all first. One that was killed leaves "
            f"the group after 10 s."
        )
