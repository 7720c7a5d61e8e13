"""A finding as one line, in the format that the SIEM reads."""

import hmac

import msgspec

from dejavox.alerts import cef, ecs, ocsf
from dejavox.settings import Settings
from dejavox_schemas.finding import Finding

# Splunk cuts events at 10,000 bytes.
MAX_BYTES = 9_900

_FORMATS = {"ocsf": ocsf.render, "ecs": ecs.render, "cef": cef.render}


class Formatter:
    def __init__(self, settings: Settings, secret: bytes | None) -> None:
        self._render = _FORMATS[settings.format]
        self._secret = secret if settings.pseudonymise else None

    def __call__(self, finding: Finding) -> bytes:
        """Members are left off the end of the list until the line fits."""
        members = finding.members
        if secret := self._secret:
            members = [
                msgspec.structs.replace(member, speaker=pseudonym(member.speaker, secret))
                for member in members
            ]
        while True:
            line = self._render(msgspec.structs.replace(finding, members=members))
            if len(line) <= MAX_BYTES or not members:
                return line
            members = members[:-1]


def pseudonym(account: str, secret: bytes) -> str:
    return account and hmac.digest(secret, b"account " + account.encode(), "sha256").hex()[:24]
