"""What a SIEM is left with, once it has read a run's alerts."""

from collections import defaultdict

from tests.support.alerts import members

CREATE, UPDATE, CLOSE = 1, 2, 3


def lives(alerts):
    """Each finding's alerts in order, with any that was sent twice counted once."""
    by_id = {}
    for alert in alerts:
        first = by_id.setdefault(alert["metadata"]["uid"], alert)
        assert _headline(first) == _headline(alert), "two different alerts have one id"
    found = defaultdict(list)
    for alert in by_id.values():
        found[alert["finding_info"]["uid"]].append(alert)
    return list(found.values())


def activities(alerts):
    return [[alert["activity_id"] for alert in life] for life in lives(alerts)]


def outcome(alerts):
    """The close of each finding that was neither merged nor withdrawn. All must have closed."""
    for life in activities(alerts):
        assert life == [CREATE, *[UPDATE] * (len(life) - 2), CLOSE], "a finding was lost"
    return sorted(
        (sorted(members(close)), close["unmapped"]["kind"], close["severity"], close["count"])
        for *_, close in lives(alerts)
        if "merged_into" not in close["unmapped"] and close["severity"] != "Informational"
    )


def _headline(alert):
    return alert["finding_info"]["uid"], alert["activity_id"], alert["severity"]
