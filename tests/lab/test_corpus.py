import pytest

from dejavox import DejavoxError
from dejavox.lab.corpus import distinct, read_corpus


def corpus(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


@pytest.mark.parametrize(
    ("paths", "speakers"),
    [
        (
            ["TRAIN/DR1/FCJF0/SA1.WAV", "TRAIN/DR1/FCJF0/SA1.PHN", "TEST/DR2/MABW0/SA1.WAV"],
            ["FCJF0", "MABW0"],
        ),
        (["wav/id1/abc/1.wav", "wav/id1/def/1.wav", "wav/id2/ghi/1.m4a"], ["id1", "id1", "id2"]),
        (
            [
                "wav48/p225/p225_1_mic1.flac",
                "wav48/p225/p225_1_mic2.flac",
                "wav48/p226/p226_1_mic1.flac",
                "txt/p225/p225_1.txt",
            ],
            ["p225", "p226"],
        ),
        (["ann/1.wav", "bob/1.wav"], ["ann", "bob"]),
        (["1.wav"], [""]),
    ],
    ids=["TIMIT", "VoxCeleb", "VCTK", "speakers", "flat"],
)
def test_folders_as_corpora_come(tmp_path, paths, speakers):
    assert (
        sorted(clip.speaker for clip in distinct(read_corpus(corpus(tmp_path, *paths)))) == speakers
    )


def test_common_voice(tmp_path):
    corpus(tmp_path, "clips/a.mp3", "clips/b.mp3")
    (tmp_path / "validated.tsv").write_text(
        'client_id\tpath\tsentence\nann\ta.mp3\t"Oh\nbob\tb.mp3\tNo\n'
    )
    assert [(c.speaker, c.path.name) for c in read_corpus(tmp_path)] == [
        ("ann", "a.mp3"),
        ("bob", "b.mp3"),
    ]


def test_a_manifest_as_a_spreadsheet_saves_it(tmp_path):
    corpus(tmp_path, "x/a.wav")
    (tmp_path / "manifest.csv").write_text("path,speaker\nx/a.wav,ann\n")
    (tmp_path / "saved.csv").write_bytes(
        "\r\nSpeaker; Path\r\nann;x\\a.wav\r\n;\r\n".encode("utf-8-sig")
    )
    assert read_corpus(tmp_path / "saved.csv") == read_corpus(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("file\na.wav", "one being 'path'"), ("path\nb.wav", "'b.wav'"), ("", "path")],
)
def test_a_wrong_manifest_is_refused(tmp_path, text, cause):
    (tmp_path / "manifest.csv").write_text(text)
    with pytest.raises(DejavoxError, match=cause):
        read_corpus(tmp_path)


def test_no_speaker_is_in_both_halves(tmp_path):
    clips = read_corpus(
        corpus(tmp_path, *(f"s{n}/{take}.wav" for n in range(20) for take in range(3)))
    )
    tune, report = ({c.speaker for c in clips if c.half == half} for half in ("tune", "report"))
    assert tune
    assert report
    assert not tune & report
