"""`dejavox explain`: writes a page that shows why a finding was made."""

import argparse
import asyncio
from pathlib import Path

from dejavox.alerts.board import Board, uid_prefix
from dejavox.cli import config
from dejavox.cli.terminal import say
from dejavox.explain import case, page
from dejavox.ingest.files import lines_of
from dejavox.ingest.records import Record
from dejavox.settings import Settings
from dejavox_schemas.internal import Position
from dejavox_streams.client import lookup
from dejavox_streams.topics import Topics


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("finding", metavar="FINDING", help="its uid, or the beginning of it")
    parser.add_argument("--alerts", metavar="FILE", help="what `scan` printed [the alerts topic]")
    parser.add_argument("--output", "-o", metavar="FILE", type=Path, help="[finding-UID.html]")
    config.add_flags(parser, *config.KAFKA, *config.RECORDS)


def run(options: argparse.Namespace) -> int:
    settings, board = config.load(options), Board(prefix=uid_prefix(options.finding))
    if options.alerts:
        with Path(options.alerts).open("rb") as file:
            for record in lines_of(file, options.alerts):
                board.add_alert(record.value)
    else:
        asyncio.run(_fill(board, settings))
    standing, alerts = board.the_one(options.alerts or "The alerts topic"), board.history

    positions = {member.position for member in case.shown_members(case.listed_members(alerts))}
    in_files = {position for position in positions if position.partition is None}
    records, denied = asyncio.run(_from_topics(settings, positions - in_files))
    # Whoever can write to the alerts topic must not get to name files on this machine.
    records += case.records_in_files(in_files) if options.alerts else []
    exhibits = case.exhibits(alerts, records, settings, denied)

    output = options.output or Path(f"finding-{Path(alerts[0].uid[:8]).name}.html")
    output.touch(mode=0o600)
    output.write_text(
        page.render(standing, alerts, exhibits, settings.rules.thresholds), encoding="utf-8"
    )
    if lost := [exhibit for exhibit in exhibits if exhibit.lost]:
        say(
            f"{len(lost)} of {len(exhibits)} records could not be read, such as "
            f"{lost[0].member.position}: {lost[0].lost}."
        )
    print(output)
    return 0


async def _fill(board: Board, settings: Settings) -> None:
    topics = Topics(settings)
    await lookup.read_all(settings, topics.alerts, board.add_alert)
    if await lookup.may(settings, "Read", topics.flagged):
        await lookup.read_all(settings, topics.flagged, board.add_verdict)
    else:
        say(f"This user may not read {topics.flagged}, so the page is as of the last alert.")


async def _from_topics(
    settings: Settings, positions: set[Position]
) -> tuple[list[Record], set[str]]:
    """Fetch the records at these positions. Also return the topics that this user may not read."""
    topics = {position.topic for position in positions}
    denied = {topic for topic in topics if not await lookup.may(settings, "Read", topic)}
    allowed = {position for position in positions if position.topic not in denied}
    return await lookup.records_at(settings, allowed) if allowed else [], denied
