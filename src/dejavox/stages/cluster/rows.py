"""A query as it is compared at a home: its entry in the bucket, and what is stored for it."""

from msgspec import Struct

from dejavox import limits
from dejavox.audio import RATE
from dejavox.features.clip import Clip, concatenate
from dejavox.features.fbank import HOP
from dejavox.stages.cluster.bucket import HomeEntry
from dejavox_schemas.internal import Features, Link, Match, QueryInfo

MATCH_FRAMES = 256
"""A match is aligned, and passed on, as up to 8 s of each clip."""

# Comparing two queries costs the product of their lengths, so many long views share a limit.
_MOST_FRAMES = 2 * (limits.MAX_SECONDS + 1) * RATE // HOP


class Row(Struct, frozen=True):
    entry: HomeEntry
    query: QueryInfo
    clip: Clip


class Linked(Struct, frozen=True):
    """An earlier row that the new one belongs with, and the stretch of each that shows it."""

    link: Link
    other: Row
    new: Clip = Clip(b"")
    old: Clip = Clip(b"")

    def as_match(self, new: QueryInfo, old: QueryInfo) -> Match:
        signatures = self.new.signature, self.old.signature
        return Match(self.link, new, old, *signatures, self.new.sketch, self.old.sketch)


def end_to_end(views: list[Features]) -> Clip:
    if len(views) == 1:
        return Clip(*views[0])
    return concatenate([Clip(*view).part(0, _MOST_FRAMES // len(views)) for view in views])
