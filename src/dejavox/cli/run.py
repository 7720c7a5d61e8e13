"""`dejavox run`: the Kafka worker."""

import argparse
import asyncio

from dejavox.cli import config
from dejavox.cli.terminal import start_logging


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="log Faust and aiokafka too")
    config.add_flags(
        parser,
        *config.KAFKA,
        *config.SIZES,
        "state",
        "listen",
        *config.DETECTION,
        *config.RECORDS,
        *config.ALERTS,
        "heartbeat",
        "allow",
        *("model", "calibration", "enrol", "model_token", "role"),
    )


def run(options: argparse.Namespace) -> int:
    settings = config.load(options)
    start_logging(verbose=options.verbose)
    from dejavox_agents.serve import serve  # Slow, and not needed for --help or a wrong setting.

    asyncio.run(serve(settings))
    return 0
