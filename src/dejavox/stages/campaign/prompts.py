"""A tenant's prompts: sounds that its callers share, beside what each of them says.

When two queries first share such a sound it is a candidate. Once it has been heard at enough
accounts it is known, and is cut out of every match. An attacker can hide a recording among other
speech so that it looks just the same. The verifier tells the two apart: it accepts most callers who
carry a prompt, and rejects a run of probes.
"""

from collections.abc import Sequence

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from dejavox import thresholds
from dejavox.features.clip import Clip
from dejavox.features.fbank import FRAMES_PER_SECOND
from dejavox.features.signature import Signature
from dejavox.features.sketch import Sketch
from dejavox.rules import Rules
from dejavox.stages import hashing
from dejavox.state.table import Table
from dejavox_schemas.internal import QueryInfo

_DECISIONS_KEPT = 32


class Prompt(Struct, array_like=True, frozen=True):
    id: int
    signature: Signature
    accounts: list[int] = field(default_factory=list)
    """Hashes of the accounts that it has been heard at, up to as many as make it known."""
    heard_ms: int = 0
    sketch: Sketch = b""
    decided: list[QueryInfo] = field(default_factory=list)
    """The latest queries in the window that held it and had a decision, in order of time."""

    @property
    def clip(self) -> Clip:
        return Clip(self.signature, self.sketch)

    @property
    def is_known(self) -> bool:
        return len(self.accounts) >= thresholds.PROMPT_ACCOUNTS

    @property
    def description(self) -> str:
        seconds = self.clip.frame_count / FRAMES_PER_SECOND
        return f"background audio {self.id >> 32:08x}, about {seconds:.1f} s long, such as a prompt"

    @property
    def rejected_run(self) -> list[QueryInfo]:
        """The latest queries, if rejections outnumber acceptances among them beyond chance."""
        excess, start = 0, 0
        for n, query in enumerate(self.decided):
            if excess <= 0:
                excess, start = 0, n
            excess += {False: 1, True: -1, None: 0}[query.accepted]
        return self.decided[start:] if excess >= thresholds.REJECTED_RUN else []

    def probes_like(self, query: QueryInfo) -> list[QueryInfo]:
        """The other rejected queries of a run that this one is part of.

        An accepted query is part of it only if it is the first, or it may be an honest caller's.
        """
        others = [other for other in self.rejected_run if other.query_hash != query.query_hash]
        accepted = {other.query_hash for other in self.decided if other.accepted}
        if query.accepted is False or accepted == {query.query_hash}:
            return [other for other in others if other.accepted is False]
        return []

    def heard_in(
        self, queries: Sequence[QueryInfo], time_ms: int, rules: Rules, *, copies: bool
    ) -> "Prompt":
        """The prompt, with the accounts and the decisions of those queries added.

        If they are copies apart from the prompt, their decisions say nothing about it.
        """
        heard_at = {hashing.number(query.speaker or query.query_hash) for query in queries}
        since_ms = queries[-1].time_ms - rules.window_ms
        decided = {query.query_hash: query for query in self.decided if query.time_ms >= since_ms}
        for query in queries:
            if query.accepted is not None:
                brief = replace(query, block_hashes=b"", anchor_keys=b"", channel_keys=())
                decided.setdefault(query.query_hash, brief)
                if copies:
                    decided[query.query_hash] = replace(brief, accepted=None)
        return replace(
            self,
            accounts=sorted({*self.accounts, *heard_at})[: thresholds.PROMPT_ACCOUNTS],
            heard_ms=time_ms,
            decided=sorted(decided.values(), key=lambda query: query.order)[-_DECISIONS_KEPT:],
        )


_decoder = msgspec.msgpack.Decoder(Prompt)


def read(table: Table, tenant: str) -> list[Prompt]:
    return [_decoder.decode(row) for _, row in sorted(table.rows(_group(tenant)).items())]


def remember(table: Table, tenant: str, heard: list[Prompt], before: list[Prompt]) -> None:
    """Store prompts that were just heard. With too many, old candidates are forgotten first."""
    for prompt in heard:
        table.put(_group(tenant), prompt.id.to_bytes(8), msgspec.msgpack.encode(prompt))
    latest = {prompt.id: prompt for prompt in (*before, *heard)}
    by_worth = sorted(latest.values(), key=lambda prompt: (not prompt.is_known, -prompt.heard_ms))
    for prompt in by_worth[thresholds.PROMPTS_KEPT :]:
        table.put(_group(tenant), prompt.id.to_bytes(8), None)


def _group(tenant: str) -> bytes:
    return hashing.digest("prompts", tenant)
