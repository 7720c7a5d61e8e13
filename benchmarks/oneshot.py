"""The commands that load a speaker model: `scan`, `calibrate` and `evaluate`."""

import importlib.util
import statistics

from benchmarks import clips
from benchmarks.measure import Row, command
from dejavox.audio.wav import to_wav
from dejavox.oneshot.calibration import FORMAT, Calibration, write_calibration
from dejavox.oneshot.rules import Linear
from tests.support.speech import CORPUS, record

_QUERIES, _SPEAKERS, _ROUNDS = 182, 10, 3
# Three distortions make four model passes, which is about what a calibrated rule spends.
_RULE = Linear(("shuffle 300 ms", "cut chunks", "faster tempo"), (0, 1, 1, 1), least=0, floor=0)


def scan_with_model(scratch, scale):
    """Wall time with start-up. The two take turns, so a busy moment slows both alike."""
    if not importlib.util.find_spec("resemblyzer"):
        print("Skipped scan_with_model, which needs the lab extra.")
        return
    count = max(int(_QUERIES * scale), 1)
    scan = _prepare(scratch, count)
    command("scan", scratch / "speakers" / "0")  # This fills the compile cache.
    rounds = [(command(*scan)[0], command(*scan, "--jobs", 1)[0]) for _ in range(_ROUNDS)]
    default, single = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(first / second for first, second in rounds)
    yield Row(
        f"scan --model resemblyzer, {count} queries, by default",
        statistics.median(ratios),
        "x the time of --jobs 1",
        "<= 1",
        f"{default:.1f} s against {single:.1f} s; "
        f"{ratios[0]:.2f} to {ratios[-1]:.2f} in {_ROUNDS} rounds",
    )


def lab(scratch, scale):
    """Wall time, with an empty cache of examples."""
    if not importlib.util.find_spec("resemblyzer"):
        print("Skipped lab, which needs the lab extra.")
        return
    flags = ["--model", "resemblyzer", "--cache", scratch / "cache", "--out"]
    for trials, attempts in ((40, 0), (int(400 * scale), int(16 * scale))):
        name = f"{trials} trials and {attempts} attempts"
        more = ["--trials", trials, "--attempts", attempts]
        wall, cpu = command("calibrate", CORPUS, *flags, scratch / "rule.json", *more)
        yield Row(f"dejavox calibrate, {name}", wall, "s", detail=f"{cpu:.0f} s of CPU")
    wall, cpu = command("evaluate", CORPUS, "--quick", *flags, scratch / "report")
    yield Row("dejavox evaluate --quick", wall, "s", detail=f"{cpu:.0f} s of CPU")


def _prepare(scratch, count):
    """Writes the inputs, and returns the command. With a threshold of 0, every query is checked."""
    from dejavox.oneshot.models.resemblyzer import Resemblyzer

    queries, speakers, rule = (scratch / name for name in ("queries.jsonl", "speakers", "rule"))
    for n, x in enumerate(clips.speech(_SPEAKERS, skip=count)):
        (speakers / str(n)).mkdir(parents=True)
        (speakers / str(n) / "enrolment.wav").write_bytes(to_wav(x))
    with queries.open("wb") as file:
        for n, x in enumerate(clips.speech(count)):
            file.write(record(x, f"q{n}", speaker=str(n % _SPEAKERS)) + b"\n")
    calibration = Calibration(
        format=FORMAT,
        model=Resemblyzer.identity,
        task="verification",
        threshold=0,
        rule=_RULE,
        held_out_trials=100,
        held_out_flagged=0,
    )
    write_calibration(calibration, rule)
    return "scan", queries, "--model", "resemblyzer", "--calibration", rule, "--enrol", speakers
