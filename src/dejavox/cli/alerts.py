"""`dejavox alerts`: follows the alerts topic."""

import argparse
import asyncio
import sys

from dejavox.alerts import Formatter
from dejavox.alerts.heartbeat import trial_finding
from dejavox.alerts.reading import read_alert
from dejavox.cli import config
from dejavox.cli.terminal import printable, say
from dejavox.ingest.files import now_ms
from dejavox.settings import Settings
from dejavox_streams.client import connection
from dejavox_streams.topics import Topics

_ACCOUNTS_SHOWN = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--new", action="store_true", help="leave out the alerts so far")
    parser.add_argument("--no-follow", action="store_true", help="stop at the last alert")
    parser.add_argument("--raw", action="store_true", help="print records as the SIEM gets them")
    parser.add_argument("--test", action="store_true", help="publish a test finding, and stop")
    config.add_flags(parser, "broker", "name", "format")


def run(options: argparse.Namespace) -> int:
    settings = config.load(options)
    asyncio.run(_publish_test(settings) if options.test else _follow(settings, options))
    return 0


def readable(record: bytes) -> str:
    alert = read_alert(record)
    if alert is None:
        return printable(record.decode(errors="backslashreplace"))
    more = ", ..." * (len(alert.accounts) > _ACCOUNTS_SHOWN)
    accounts = f" [{', '.join(alert.accounts[:_ACCOUNTS_SHOWN])}{more}]" if alert.accounts else ""
    when = f"{alert.time:%Y-%m-%d %H:%M:%SZ}"
    return printable(
        f"{when}  {alert.severity:<8} {alert.activity:<6} {alert.uid}  {alert.reason}{accounts}"
    )


async def _follow(settings: Settings, options: argparse.Namespace) -> None:
    async with connection.reader(settings, Topics(settings).alerts) as consumer:
        if options.new:
            await consumer.seek_to_end()
        async for record in connection.until_end(consumer) if options.no_follow else consumer:
            line = record.value or b""
            sys.stdout.buffer.write((line if options.raw else readable(line).encode()) + b"\n")
            sys.stdout.buffer.flush()


async def _publish_test(settings: Settings) -> None:
    topic, finding = Topics(settings).alerts, trial_finding(now_ms())
    async with connection.admin(settings) as admin:
        connection.require(topic, await connection.partition_counts(admin))
    async with connection.producer(settings) as producer:
        await producer.send_and_wait(
            topic, Formatter(settings, None)(finding), finding.uid.encode()
        )
    say(f"Published the test finding {finding.uid} on {topic}.")
