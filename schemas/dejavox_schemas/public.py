"""The records that users' programs write and read, apart from alerts."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

Outcome = Literal[
    "clear", "suspect", "adversarial", "duplicate", "unscorable", "rejected", "unchecked"
]

Action = Literal["proceed", "step_up"]

_KIND = (
    "Why: the kind of the query's finding, `account-under-attack`, or why a check was not made. "
    "It is null if every check passed"
)


class Query(Struct, frozen=True):
    """One request to the speaker verifier."""

    audio: Annotated[bytes, Meta(description="A whole audio file, or headerless samples")]
    id: Annotated[str | None, Meta(description="By default, the record's position")] = None
    time: Annotated[
        datetime | float | None,
        Meta(description="ISO 8601 or an epoch number. By default, when the record was received"),
    ] = None
    tenant: Annotated[str | None, Meta(description="Tenants share no history")] = None
    speaker: Annotated[str | None, Meta(description="The claimed account")] = None
    source: Annotated[str | None, Meta(description="An address, phone number or device")] = None
    call: Annotated[str | None, Meta(description="Retries within one call count once")] = None
    score: Annotated[float | None, Meta(description="The verifier's score")] = None
    accepted: Annotated[bool | None, Meta(description="The verifier's decision")] = None
    encoding: Annotated[
        str | None,
        Meta(description="Of headerless audio: pcm_s16le, pcm_s16be, mulaw, alaw or gsm"),
    ] = None
    sample_rate: Annotated[int | None, Meta(description="Of headerless audio, in Hz")] = None
    channels: Annotated[int | None, Meta(description="Of headerless audio. By default, 1")] = None

    def __repr__(self) -> str:
        """Show the query without its audio, so that logging it leaks no voice."""
        return f"Query(id={self.id!r}, speaker={self.speaker!r}, audio=<{len(self.audio)} bytes>)"


class Verdict(Struct, frozen=True):
    """What is known about one query."""

    id: str
    verdict: Outcome
    campaign: Annotated[str | None, Meta(description="The uid of the query's finding")] = None
    reason: str | None = None
    speaker: Annotated[str | None, Meta(description="If it is flagged, its account")] = None
    call: Annotated[str | None, Meta(description="If it is flagged, its call")] = None
    count: Annotated[int | None, Meta(description="The attempts in its finding so far")] = None
    kind: Annotated[str | None, Meta(description=_KIND)] = None
    action: Annotated[Action, Meta(description="What the verifier should do")] = "step_up"

    def __post_init__(self) -> None:
        """Derive `action`: proceed only if every check that applies to the query has passed."""
        is_flagged = self.campaign is not None or self.verdict not in ("clear", "duplicate")
        may_proceed = not is_flagged and self.kind in (None, "not-enrolled")
        force_setattr(self, "action", "proceed" if may_proceed else "step_up")


class Dismissal(Struct, frozen=True):
    """Asks the workers to close a finding."""

    uid: Annotated[str, Meta(max_length=36)]
    reason: Annotated[str, Meta(min_length=1, max_length=500)]
    by: Annotated[str, Meta(description="Who asks", min_length=1, max_length=100)]


class DeadLetter(Struct, frozen=True):
    """Where an unreadable record is, and what is wrong with it."""

    topic: str
    partition: int
    offset: int
    reason: str
