import contextlib
import shutil

from dejavox_schemas.internal import Posting, unpack
from tests.support import wait_for
from tests.support.alerts import latest
from tests.support.speech import probes, record, voice

FLAGS = ("--window", "12s", "--partitions", 2)


def holders(deployment, marks):
    """The files of the workers and of the broker that hold any of these bytes."""
    folders = [deployment.folder, *(deployment.broker.folder / "data").glob(f"*{deployment.name}*")]
    found = set()
    for path in (path for folder in folders for path in folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            data = path.read_bytes()
            found |= {path.parent.name for mark in marks if mark in data}
    return found


def test_fingerprints_leave_every_disk_and_findings_close_on_an_idle_topic(deployment):
    worker = deployment.start(*FLAGS, state="state").ready()
    deployment.send(
        [record(x, speaker="v") for x in [*probes(voice(1), 4), voice(2)]], partitions=2
    )
    deployment.settle()
    sent = [
        m
        for v in deployment.values(deployment.private("postings"))
        for m in unpack(v)
        if isinstance(m, Posting)
    ]
    pieces = {p.features[at : at + 20] for p in sent for at in range(0, len(p.features) - 20, 100)}
    marks = {piece for piece in pieces if len(set(piece)) > 12} | {p.key for p in sent}
    places = " ".join(holders(deployment, marks))
    for topic in ("postings", "buckets", "matches", "campaigns"):
        assert deployment.private(topic) in places
    assert "0" in places.split()

    worker.kill()
    worker = deployment.start(*FLAGS, state="state").ready()
    wait_for(lambda: not holders(deployment, marks), "the fingerprints to go")
    assert [(a["activity_name"], a["count"]) for a in latest(deployment.read("alerts"))] == [
        ("Close", 4)
    ]

    # Retention has now emptied both changelogs, on which Faust's recovery is known to hang.
    wait_for(lambda: not deployment.values(deployment.private("campaigns")), "an empty changelog")
    worker.stop()
    shutil.rmtree(worker.state)
    deployment.start(*FLAGS, state="state").ready()
    deployment.send([record(x) for x in probes(voice(3), 3)], partitions=2)
    deployment.settle()
    assert len(latest(deployment.read("alerts"))) == 2
