"""`dejavox topics`: prints, creates or checks the topics and the rights that a worker needs."""

import argparse
import asyncio
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator

from dejavox.cli import config
from dejavox.cli.terminal import printable, say
from dejavox.settings import Settings
from dejavox_streams.deployment import checkup, facts
from dejavox_streams.provisioning import new_topics, provision
from dejavox_streams.provisioning.survey import Survey
from dejavox_streams.topics import DEFAULT_PARTITIONS, Topic, Topics


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "`print` writes a shell script and needs no broker. `check` exits 1 on a fault. `change` "
        "gives a deployment another window or other shared settings, and may shorten retention."
    )
    actions = ("print", "create", "check", "change")
    parser.add_argument("action", nargs="?", choices=actions, default="print")
    parser.add_argument("--principal", help="the worker's, for the ACLs [User:SASL_USER]")
    parser.add_argument(
        "--command-config", metavar="FILE", help="an administrator's settings for Kafka's tools"
    )
    config.add_flags(
        parser, *config.KAFKA, *config.SIZES, *config.DETECTION, *config.RECORDS, *config.ALERTS
    )


def run(options: argparse.Namespace) -> int:
    settings = config.load(options)
    if options.action == "create":
        count = len(asyncio.run(_create(settings)).plan)
        say(f"All {count} topics exist. `dejavox topics print` has the commands for the ACLs.")
    elif options.action == "change":
        for change in asyncio.run(facts.change(settings)) or ["no shared setting has changed"]:
            say(f"{change[0].upper()}{change[1:]}.")
        say("Restart each worker with these settings.")
    elif options.action == "check":
        report = asyncio.run(checkup.check_topics(settings))
        lines = report.problems or ["Every topic and every right is as a worker needs it."]
        print(*map(printable, [*lines, *report.notes]), sep="\n")
        return 1 if report.problems else 0
    else:
        principal = options.principal or f"User:{settings.sasl_user or settings.name}"
        print("\n".join(_script(settings, principal, options.command_config)))
    return 0


async def _create(settings: Settings) -> Survey:
    if known := await facts.read(settings):
        facts.require_agreement(settings, known, only="window")
    found = await provision.create_topics(settings, known)
    found.log()
    return found


def _script(settings: Settings, principal: str, command_config: str | None) -> Iterator[str]:
    topics = Topics(settings)
    plan = topics.plan(settings.partitions or DEFAULT_PARTITIONS, settings.campaign_partitions or 1)
    cluster = ["--bootstrap-server", settings.broker]
    cluster += ["--command-config", command_config] if command_config else []
    yield from (f"# {row}" for row in _table(plan, topics.users))
    yield "set -e"

    replication, durable = new_topics.durability(settings, brokers=3)
    yield f"\n# {replication} replicas. --replication sets another number."
    for topic in plan:
        if topic.name not in topics.users:
            create = ["kafka-topics.sh", *cluster, "--create", "--if-not-exists"]
            shape = [
                "--partitions",
                str(topic.partitions),
                "--replication-factor",
                str(replication),
            ]
            configs = [f"{key}={value}" for key, value in (durable | topic.config).items()]
            yield shlex.join([*create, "--topic", topic.name, *shape, *_each("--config", configs)])

    yield "\n# All that a worker needs. Read and Write each imply Describe."
    grant = ["kafka-acls.sh", *cluster, "--add", "--allow-principal", principal]
    by_rights = defaultdict(list)
    for topic in plan:
        by_rights[topic.rights].append(topic.name)
    for rights, names in by_rights.items():
        yield shlex.join([*grant, *_each("--operation", list(rights)), *_each("--topic", names)])
    yield shlex.join([*grant, "--operation", "Read", *_each("--group", list(topics.groups))])

    roles = {
        "SIEM": ("A SIEM, which needs Read on its own group too", {"Read": [topics.alerts]}),
        "ANALYST": (
            "An analyst: `alerts`, `findings` and `explain`, with no audio and no fingerprints",
            {"Read": [topics.alerts, topics.flagged]},
        ),
        "LISTENER": (
            "An analyst who may hear the audio in `explain` too",
            {"Read": [topics.queries]},
        ),
        "DISMISSER": ("An analyst who may `dismiss` too", {"Write": [topics.dismissals]}),
        "SERVER": (
            "`dejavox serve`",
            {
                "Read": [topics.deployment, topics.receipts],
                "Write": [topics.postings],
            },
        ),
    }
    for role, (who, needs) in roles.items():
        yield f"\n# {who}:"
        for right, names in needs.items():
            command = [*grant[:-1], f"User:{role}", "--operation", right, *_each("--topic", names)]
            yield f"# {shlex.join(command)}"


def _each(flag: str, values: list[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def _table(plan: list[Topic], users: Collection[str]) -> Iterator[str]:
    rows = [("TOPIC", "PARTITIONS", "RETENTION", "WORKER MAY", "HOLDS")]
    for topic in plan:
        shape = ("yours", "yours") if topic.name in users else (topic.partitions, _kept(topic))
        rows.append((topic.name, str(shape[0]), shape[1], ", ".join(topic.rights), topic.holds))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _kept(topic: Topic) -> str:
    match topic.config.get("retention.ms"):
        case None:
            return "default"
        case "-1":
            return "for ever"
        case ms:
            return f"{int(ms) / 3_600_000:.4g} h"
