"""What the operator has declared harmless: monitors, prompts and hold music."""

import ipaddress
from contextlib import suppress
from dataclasses import dataclass

from dejavox.features.clip import Clip
from dejavox.ingest.addresses import address


@dataclass(frozen=True)
class Entry:
    name: str
    expires_ms: int
    tenant: str | None = None
    """None for every tenant."""
    speaker: str = ""
    source: str = ""
    """A monitor is known by both. The source may be a network, such as 10.1.0.0/24."""
    clip: Clip | None = None
    """Of allowed audio."""

    def is_sender(self, speaker: str, source: str) -> bool:
        if self.clip or speaker != self.speaker:
            return False
        if ip := address(source)[0]:
            with suppress(ValueError):
                return ipaddress.ip_address(ip) in ipaddress.ip_network(self.source, strict=False)
        return source == self.source


@dataclass(frozen=True)
class Allowed:
    """The entries that are in force for one tenant."""

    entries: tuple[Entry, ...] = ()

    @classmethod
    def of(cls, entries: tuple[Entry, ...], tenant: str, now_ms: int) -> "Allowed":
        return cls(
            tuple(e for e in entries if e.tenant in (None, tenant) and now_ms < e.expires_ms)
        )

    def monitor(self, *senders: tuple[str, str]) -> Entry | None:
        """If every speaker and source given is a monitor's, the entry of the last of them."""
        if not self.entries:
            return None
        found = [
            next((e for e in self.entries if e.is_sender(*sender)), None) for sender in senders
        ]
        return found[-1] if found and all(found) else None

    @property
    def audio(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.clip]
