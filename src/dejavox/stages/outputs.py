"""What a stage can return: records to pass on or publish, and events that are only counted."""

from msgspec import Struct

from dejavox_schemas.finding import Finding
from dejavox_schemas.internal import Message
from dejavox_schemas.public import DeadLetter, Verdict


class Redelivered(Struct, frozen=True):
    """The posting was in its bucket already."""


class Evicted(Struct, frozen=True):
    """A full bucket gave up this many rows before their time."""

    rows: int


class Spared(Struct, frozen=True):
    """This entry of the allow-list kept one query out of a campaign."""

    entry: str


class Withdrawn(Struct, frozen=True):
    """The finding with this uid, which verdicts may have named, turned out to be retries."""

    uid: str


Output = Message | Finding | Verdict | DeadLetter | Redelivered | Evicted | Spared | Withdrawn
