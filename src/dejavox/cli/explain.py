"""`dejavox explain`: writes a page that shows why a finding was made."""

import argparse
import asyncio
from pathlib import Path

from dejavox.cli import config
from dejavox.cli.terminal import say
from dejavox.explain import case, page
from dejavox.ingest.files import lines_of
from dejavox.ingest.records import Record
from dejavox_streams import lookup


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("finding", metavar="FINDING", help="its uid, or the beginning of it")
    parser.add_argument("--alerts", metavar="FILE", help="what `scan` printed [the alerts topic]")
    parser.add_argument("--output", "-o", metavar="FILE", type=Path, help="[finding-UID.html]")
    config.add_flags(parser, *config.KAFKA, *config.RECORDS)


def run(options: argparse.Namespace) -> int:
    settings, finding = config.load(options), options.finding.strip().lower()
    if options.alerts:
        with Path(options.alerts).open("rb") as file:
            lines = [record.value for record in lines_of(file, options.alerts)]
    else:
        lines = asyncio.run(lookup.alerts_mentioning(settings, finding))
    alerts = case.history(lines, finding, options.alerts or "The alerts topic")

    positions = {member.position for member in case.listed_members(alerts)}
    in_files = {position for position in positions if position.partition is None}
    # Whoever can write to the alerts topic must not get to name files on this machine.
    records: list[Record] = list(case.records_in_files(in_files)) if options.alerts else []
    if positions - in_files:
        records += asyncio.run(lookup.records_at(settings, positions - in_files))
    exhibits = case.exhibits(alerts, records, settings)

    output = options.output or Path(f"finding-{Path(alerts[0].uid[:8]).name}.html")
    output.touch(mode=0o600)
    output.write_text(page.render(alerts, exhibits), encoding="utf-8")
    if lost := [exhibit for exhibit in exhibits if exhibit.lost]:
        say(
            f"{len(lost)} of {len(exhibits)} records could not be read, such as "
            f"{lost[0].member.position}: {lost[0].lost}."
        )
    print(output)
    return 0
