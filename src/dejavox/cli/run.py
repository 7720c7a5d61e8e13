"""`dejavox run`: the Kafka worker."""

import argparse
import asyncio
import os

from dejavox.cli import config
from dejavox.cli.terminal import start_logging

_FAUST_VARIABLES = ("FAUST_", "F_", "DJANGO_SETTINGS_MODULE", "NO_CYTHON", "DEVLOG")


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
    # Faust reads these as it is imported, and no variable but our own may change a worker.
    for name in [name for name in os.environ if name.startswith(_FAUST_VARIABLES)]:
        del os.environ[name]
    from dejavox_agents.running import run_worker  # Slow, and not needed for a wrong setting.

    asyncio.run(run_worker(settings))
    return 0
