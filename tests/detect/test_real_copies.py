"""Real speech: copies that were changed on their way are flagged, and people's repeats are not."""

import base64
import csv
import functools
from collections import defaultdict

import orjson
import pytest

from dejavox.audio import RATE, effects
from dejavox.audio.decode import decode
from dejavox.lab.changes import CHANGES
from tests.detect.rules.traffic import Detector, findings_from_calls, new_rng, pages_from_calls
from tests.support import need
from tests.support.speech import CORPUS, real

INPUTS, REAL = CORPUS.with_name("inputs"), CORPUS.with_name("real")


def verdicts_on(name, detector):
    need(INPUTS.is_dir(), "the sample queries in ../shared/inputs")
    queries = [orjson.loads(line) for line in (INPUTS / f"{name}.jsonl").read_bytes().splitlines()]
    return [
        detector.hear(
            base64.b64decode(query["audio"]),
            query["time"] - queries[0]["time"],
            **{field: query[field] for field in ("speaker", "call", "accepted")},
        )
        for query in queries
    ]


@functools.cache
def clips_by_speaker(set_name):
    """Each speaker's clips, in the manifest's order."""
    need(REAL.is_dir(), "the recordings in ../shared/real")
    clips = defaultdict(list)
    with (REAL / "manifest.csv").open() as file:
        for row in csv.DictReader(file):
            if row["set"] == set_name:
                clips[row["speaker"]].append(decode((REAL / row["path"]).read_bytes()))
    return clips


def piece(x, start_s, seconds):
    return x[start_s * RATE : (start_s + seconds) * RATE]


@pytest.mark.parametrize("how", ["drift-800ppm", "jitter-buffer", "vad-trimmed", "g729", "rnnoise"])
def test_a_replay_that_the_line_has_changed_is_flagged(how):
    first, second = verdicts_on(f"replay-{how}", Detector())
    assert first == "clear"
    assert second in ("suspect", "adversarial")


def test_different_sentences_on_one_steady_pitch_page_nobody():
    detector = Detector()
    verdicts_on("steady-pitch-voice", detector)
    assert not detector.pages


def test_different_sentences_on_one_steady_pitch_are_clear():
    assert set(verdicts_on("steady-pitch-voice", Detector())) == {"clear"}


@pytest.mark.parametrize("start_s", [0, 1])
def test_three_seconds_through_a_real_loudspeaker_and_g711_are_a_replay(start_s):
    for clips in clips_by_speaker("loudspeakers").values():
        original, *replays = (effects.through(piece(x, start_s, 3), "g711") for x in clips)
        assert [pages_from_calls([original, x], "a") for x in replays] == 9 * [{"replay"}]


@pytest.mark.parametrize(("start_s", "seconds"), [(1, 2), (3, 3), (6, 4), (10, 2)])
def test_people_who_recite_one_text_in_call_after_call_page_nobody(start_s, seconds):
    detector = Detector()
    takes = [(name, x) for name, own in clips_by_speaker("recitals").items() for x in own]
    verdicts = [
        detector.hear(piece(x, start_s, seconds), 600 * n, speaker=name, call=f"c{n}")
        for n, (name, x) in enumerate(takes)
    ]
    assert not detector.pages
    assert verdicts.count("clear") >= 0.9 * len(takes)


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_sentence_is_flagged_at_its_second_use(name):
    rng = new_rng()
    found = [findings_from_calls([x, CHANGES[name](x, rng)], "a") for x in real("sentences", 6)]
    assert found == 6 * [{"replay"}]
