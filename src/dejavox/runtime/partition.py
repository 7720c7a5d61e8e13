"""One partition's state, and the stage that works on it. Every runtime is made of these."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import cached_property

from dejavox.rules import Rules
from dejavox.runtime.allowlist import AllowList
from dejavox.runtime.topology import Stream
from dejavox.stages.campaign.stage import CampaignStage
from dejavox.stages.cluster.rows import MATCH_FRAMES
from dejavox.stages.cluster.stage import ClusterStage
from dejavox.stages.outputs import Output
from dejavox.state.table import Table
from dejavox_schemas.internal import Message, Referral

Clock = Callable[[], int]
"""Gives the local time, in milliseconds since the epoch."""

_CHANGELOG_RECORD_BYTES = 256 * 2**10
_REFERRALS_REMEMBERED = 4_096


class Partition:
    """A worker has one for each partition of a stream. An embedded run has one for both streams."""

    def __init__(
        self,
        table: Table,
        rules: Rules,
        clock: Clock,
        allow_list: AllowList | None = None,
        number: int = 0,
        *,
        is_partial: bool = False,
    ) -> None:
        """`is_partial` says that the table holds only the partition's latest history."""
        self.table, self.number, self.is_partial = table, number, is_partial
        self._rules, self._clock, self._allow_list = rules, clock, allow_list or AllowList(None)
        self.cluster = ClusterStage(table, rules, number, is_partial=is_partial)
        self._referred: OrderedDict[tuple[object, ...], None] = OrderedDict()

    @cached_property
    def campaigns(self) -> CampaignStage:
        """The stage keeps some rows in memory, so ask for it only once the table is restored."""
        return CampaignStage(self.table, self._rules, lambda: self._allow_list.entries)

    def process(
        self, stream: Stream, messages: Iterable[Message], time_ms: int, request: int | None = None
    ) -> list[Output]:
        """`time_ms` is when the messages were sent, which stays the same if they are read again."""
        stage = self.cluster if stream is Stream.POSTINGS else self.campaigns
        self.table.advance_to(self._clock())
        outputs: list[Output] = []
        for message in messages:
            if not (isinstance(message, Referral) and self._is_repeated(message, request)):
                self.table.close_batch(over_bytes=_CHANGELOG_RECORD_BYTES)
                outputs += stage.process(message, time_ms)
        return outputs

    def close_findings(self, because: str = "") -> list[Output]:
        self.table.advance_to(self._clock())
        return self.campaigns.findings.close_all(self.table.now_ms, because)

    def _is_repeated(self, referral: Referral, request: int | None) -> bool:
        """Several of a query's keys may ask for the same comparison, which need be made only once.

        A request of `dejavox serve` waits only for its own comparisons, so it makes them again.
        """
        new, old = referral.new_spot, referral.old_spot
        stretches = new.view, old.view, 2 * new.start // MATCH_FRAMES
        comparison = (referral.new.number, referral.old, stretches, request)
        if comparison in self._referred:
            return True
        self._referred[comparison] = None
        if len(self._referred) > _REFERRALS_REMEMBERED:
            self._referred.popitem(last=False)
        return False
