"""The campaign stage's rows: which campaign each take is in, the campaigns, and their deadlines."""

from typing import Literal

import msgspec
from msgspec import Struct

from dejavox.detect import hashing
from dejavox.detect.tally import Tally
from dejavox.state.table import Table
from dejavox_schemas.finding import Kind, Severity
from dejavox_schemas.internal import Sighting

_CAMPAIGNS = hashing.digest("campaigns")
_TAKES = hashing.digest("takes")
_OPEN = hashing.digest("open")
_EXAMPLES = hashing.digest("examples")
_MARKS = hashing.digest("marks")
_MEMBERS_PER_TAKE = 16

Mark = Literal["unstable", "spared"]


class Campaign(Struct, array_like=True):
    """Queries that matches have joined. It has a finding once `uid` is set."""

    id: int
    tally: Tally
    waiting: list[str]
    """The ids of members that have had no verdict yet."""
    uid: str | None = None
    opened_ms: int = 0
    announced: tuple[Kind, Severity, int] | None = None
    """The kind, severity and count's decade in the last alert."""


_campaign_or_alias = msgspec.msgpack.Decoder(Campaign | int)
_take = msgspec.msgpack.Decoder(tuple[int, list[int]])


class Ledger:
    """Make one for each step: it remembers what it has decoded, and does not see rows expire."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._decoded: dict[int, Campaign] = {}

    def find(self, *queries: Sighting) -> tuple[list[Campaign], dict[int, list[int]]]:
        """The campaigns that these queries' takes are in, and each take's members there."""
        campaigns: dict[int, Campaign] = {}
        members: dict[int, list[int]] = {seen.take: [] for seen in queries}
        for take in members:
            if stored := self.table.get(_TAKES, take.to_bytes(8)):
                campaign_id, known = _take.decode(stored)
                if campaign := self.campaign(campaign_id):
                    campaigns[campaign.id], members[take] = campaign, known
        return list(campaigns.values()), members

    def enrol(self, take: int, campaign: Campaign, members: list[int]) -> None:
        row = msgspec.msgpack.encode((campaign.id, members[-_MEMBERS_PER_TAKE:]))
        self.table.put(_TAKES, take.to_bytes(8), row)

    def campaign(self, campaign_id: int) -> Campaign | None:
        """Follows merges. None once the campaign has closed or expired."""
        found: Campaign | int = self._decoded.get(campaign_id, campaign_id)
        while isinstance(found, int):
            stored = self.table.get(_CAMPAIGNS, found.to_bytes(8))
            if stored is None:
                return None
            found = _campaign_or_alias.decode(stored)
        return self._decoded.setdefault(found.id, found)

    def save(self, campaign: Campaign) -> None:
        slot = campaign.id.to_bytes(8)
        self._decoded[campaign.id] = campaign
        self.table.put(_CAMPAIGNS, slot, msgspec.msgpack.encode(campaign))
        if campaign.uid:
            self.table.put(_OPEN, slot, self.table.now_ms.to_bytes(8))

    def remove(self, campaign: Campaign, merged_into: Campaign | None = None) -> None:
        slot = campaign.id.to_bytes(8)
        self._decoded.pop(campaign.id, None)
        alias = msgspec.msgpack.encode(merged_into.id) if merged_into else None
        self.table.put(_CAMPAIGNS, slot, alias)
        self.table.put(_EXAMPLES, slot, None)
        if campaign.uid:
            self.table.put(_OPEN, slot, None)

    def keep_example(self, campaign: Campaign, new: bytes, old: bytes) -> None:
        """The latest match's signatures, by which audio that is allowed later can explain it."""
        self.table.put(_EXAMPLES, campaign.id.to_bytes(8), msgspec.msgpack.encode((new, old)))

    def example(self, campaign: Campaign) -> tuple[bytes, bytes] | None:
        stored = self.table.get(_EXAMPLES, campaign.id.to_bytes(8))
        return msgspec.msgpack.decode(stored, type=tuple[bytes, bytes]) if stored else None

    def mark(self, what: Mark, seen: Sighting) -> bool:
        """False if the query had that mark already."""
        if self.has_mark(what, seen):
            return False
        self.table.put(_MARKS, hashing.digest(what, seen.member), b"1")
        return True

    def has_mark(self, what: Mark, seen: Sighting) -> bool:
        return self.table.get(_MARKS, hashing.digest(what, seen.member)) is not None

    def open_since(self) -> dict[int, int]:
        """For each campaign with an open finding, when it last grew."""
        rows = self.table.rows(_OPEN)
        return {int.from_bytes(slot): int.from_bytes(rows[slot]) for slot in sorted(rows)}
