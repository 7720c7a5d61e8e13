"""Reading OCSF alerts as a SIEM would."""

import functools

import jsonschema
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema


@functools.cache
def _validator():
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0"))
    return jsonschema.Draft202012Validator(
        schema.get_class_schema("detection_finding", profiles=["security_control"])
    )


def assert_valid_ocsf(alert):
    _validator().validate(alert)
    # The schema lets these two mistakes through.
    assert alert["type_uid"] == 200400 + alert["activity_id"]
    assert min(alert["time"], alert["start_time"], alert["end_time"]) > 10**12


def latest(alerts):
    """The last alert of each finding that was not merged into another."""
    findings = {alert["finding_info"]["uid"]: alert for alert in alerts}
    merged = {
        alert["finding_info"]["uid"] for alert in alerts if "merged_into" in alert["unmapped"]
    }
    return [alert for uid, alert in findings.items() if uid not in merged]


def members(alert):
    return {evidence["data"]["id"] for evidence in alert["evidences"]}
