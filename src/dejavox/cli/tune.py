"""`dejavox tune`: chooses thresholds from the user's genuine traffic."""

import argparse
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from dejavox.audio import Samples
from dejavox.audio.decode import decode_query
from dejavox.cli import config
from dejavox.cli.terminal import progress_bar, say
from dejavox.errors import DejavoxError
from dejavox.ingest.files import Inputs
from dejavox.ingest.records import Reader, Record
from dejavox.lab import tune
from dejavox.lab.material import QUERY_SAMPLES, Material
from dejavox.runtime.decoder_pool import DecoderPool
from dejavox.settings import Settings

_ATTACKS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="genuine queries, as scan takes them"
    )
    parser.add_argument("--rate", type=float, default=1e-3, help="false alerts per query [0.001]")
    parser.add_argument(
        "--out", type=Path, default=Path("thresholds.toml"), help="[thresholds.toml]"
    )
    config.add_flags(parser, *config.DETECTION, *config.RECORDS)


def run(options: argparse.Namespace) -> int:
    settings, rate = config.load(options), options.rate
    if not 0 < rate < 1:
        raise DejavoxError("--rate must be between 0 and 1, such as 0.001.")
    first: list[Record] = []

    def keeping_some(records: Inputs) -> Iterator[Record]:
        for record in records:
            if len(first) < 5 * _ATTACKS:
                first.append(record)
            yield record

    with closing(DecoderPool(settings, (settings.secret or "tune").encode())) as decoder:
        fingerprints = list(decoder(keeping_some(Inputs(options.paths))))
    traffic = [fingerprint for fingerprint in fingerprints if fingerprint.outcome == "scored"]
    scored = [
        record for record, f in zip(first, fingerprints, strict=False) if f.outcome == "scored"
    ]
    if len(scored) < 2:
        raise DejavoxError("There are too few readable queries with speech to tune on.")
    with progress_bar("thresholds") as progress:
        rungs = tune.ladder(traffic, settings.rules, progress.update)
    chosen = tune.choose(rungs, rate)
    clips = _decoded(scored, settings)
    count = min(_ATTACKS, len(clips) // 2)
    costs = tune.cost(Material("yours", clips[:count], clips[count:]), settings.rules, chosen.rules)

    unscored = len(fingerprints) - len(traffic)
    lines = [f"From {len(traffic):,} genuine queries ({unscored:,} more were not scored):"]
    lines += [
        f"  {'>' if rung is chosen else ' '} {rung.step:4.2f} x thresholds: {rung.findings} false "
        f"findings, at most {rung.bound:.2g} a query at 95% confidence"
        for rung in rungs
    ]
    if chosen.bound > rate:
        lines.append(
            f"This sample does not show a rate of {rate:g}, only {chosen.bound:.2g}. That takes "
            f"{math.ceil(3 / rate):,} or more queries, with no reused recordings among them."
        )
    lines.append(
        f"Of {count} simulated attacks, the share caught and the mean query, before and after:"
    )
    lines += [
        f"    {name:<14}{_cell(c['before']):<14}{_cell(c['after'])}" for name, c in costs.items()
    ]
    names = ("paper_distance",) if settings.profile == "paper" else ("match_score", "close_score")
    values = [f"{name} = {getattr(chosen.rules, name)}" for name in names]
    options.out.write_text(
        "".join(f"{line}\n" for line in (*(f"# {text}" for text in lines), *values))
    )
    print(*lines, *values, sep="\n")
    say(f"Wrote {options.out}. Pass it as --config, or copy its values to your settings file.")
    return 0


def _decoded(records: list[Record], settings: Settings) -> list[Samples]:
    queries = [reading.query for reading in map(Reader(settings).read, records) if reading]
    return [decode_query(query, settings.channel)[:QUERY_SAMPLES] for query in queries]


def _cell(result: dict[str, Any]) -> str:
    return f"{result['caught']:.0%}" + (f", {result['ads']:.1f}" if result["ads"] else "")
