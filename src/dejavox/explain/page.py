"""Puts the page together. It holds pictures of the audio, and none that could be played."""

import re
from collections import Counter
from datetime import UTC, datetime

import numpy as np

from dejavox import pages, thresholds
from dejavox.alerts.reading import Alert
from dejavox.explain import evidence, figures
from dejavox.explain.case import Exhibit
from dejavox.explain.comparison import compare

# Shown as escapes: in a sender's text they could reverse an account's name, or hide in it.
_UNSEEN = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2066-\u2069]")


def render(alerts: list[Alert], exhibits: list[Exhibit]) -> str:
    timed = [exhibit for exhibit in exhibits if exhibit.member.time_ms]
    accounts = Counter(exhibit.member.speaker for exhibit in timed)
    clips = [(n, e.samples) for n, e in enumerate(exhibits, 1) if e.samples is not None]
    pair = None
    if len(clips) > 1:
        (first_number, first), (last_number, last) = clips[0], clips[-1]
        comparison = compare(first, last)
        pair = {
            "numbers": (first_number, last_number),
            "image": figures.side_by_side(comparison, (first_number, last_number)),
            "identical": np.array_equal(first, last),
            "mean_db": float(np.abs(comparison.difference).mean()),
        }
        if found := evidence.between(first, last):
            repeat = evidence.of_a_repeat()
            image = figures.waveforms(found, repeat, (first_number, last_number))
            pair |= {"evidence": found, "repeat": repeat, "waveforms": image}
    page = pages.render(
        "explain.html",
        alerts=alerts,
        finding=alerts[-1],
        exhibits=exhibits,
        accounts=accounts,
        timeline=timed and figures.timeline(timed, list(accounts)),
        scores=any(e.score is not None for e in timed) and figures.scores(timed),
        pair=pair,
        when=_when,
        waveform_z=thresholds.WAVEFORM_Z,
    )
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), page)


def _when(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms / 1000, UTC):%Y-%m-%d %H:%M:%S}" if time_ms else ""
