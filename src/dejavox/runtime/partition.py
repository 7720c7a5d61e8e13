"""One partition's state, and the stage that works on it. Every runtime is made of these."""

from collections.abc import Callable, Iterable

import msgspec

from dejavox.runtime import expiry
from dejavox.runtime.topology import Stream, Topology
from dejavox.stages.campaign.stage import CampaignStage
from dejavox.stages.cluster.stage import ClusterStage
from dejavox.stages.outputs import Output
from dejavox.state.table import Store, Table, Write
from dejavox_schemas.internal import Message

Clock = Callable[[], int]
"""Gives the local time, in milliseconds since the epoch."""

_CHANGELOG_RECORD_BYTES = 256 * 2**10
_changelog_decoder = msgspec.msgpack.Decoder(list[Write])


class Partition:
    """A worker has one for each partition of a stream. An embedded run has one for both streams."""

    def __init__(self, store: Store, topology: Topology, clock: Clock) -> None:
        store.set_keep(topology.rules.keep_ms, clock())
        self.table = Table(store, topology.rules.keep_ms)
        self._topology, self._clock = topology, clock
        self._stages: dict[Stream, ClusterStage | CampaignStage] = {}

    @property
    def campaigns(self) -> CampaignStage:
        stage = self._stage(Stream.MATCHES)
        assert isinstance(stage, CampaignStage)
        return stage

    def process(self, stream: Stream, messages: Iterable[Message], time_ms: int) -> list[Output]:
        """`time_ms` is when the messages were sent, which stays the same if they are read again."""
        stage, outputs = self._stage(stream), list[Output]()
        self.table.now_ms = self._clock()
        for message in messages:
            self.table.seal(over_bytes=_CHANGELOG_RECORD_BYTES)
            outputs += stage.process(message, time_ms)
        return outputs

    def close_findings(self, because: str = "") -> list[Output]:
        self.table.now_ms = self._clock()
        return self.campaigns.findings.close_all(self.table.now_ms, because)

    def expire_slice(self) -> bool:
        """Returns whether to call again at once."""
        return expiry.expire_slice(self.table.store, self._topology.rules, self._clock())

    def seal(self) -> list[bytes]:
        """Changelog records for all the writes so far. Each holds the writes of whole messages."""
        self.table.seal()
        return [msgspec.msgpack.encode(writes) for writes in self.table.sealed()]

    def commit(self, offsets: Iterable[int]) -> None:
        """The changelog has the records from `seal`, at these offsets."""
        for offset in offsets:
            self.table.commit(offset)

    def restore(self, records: Iterable[tuple[bytes, int]], last_offset: int) -> None:
        """Apply changelog records, each given with its timestamp.

        They may have been written under another window, so rows expire by that timestamp.
        """
        keep_ms = self._topology.rules.keep_ms
        writes = [
            (group, slot, value, written_ms + keep_ms)
            for record, written_ms in records
            for group, slot, value, _ in _changelog_decoder.decode(record)
        ]
        self.table.store.apply(writes, last_offset)
        self._stages.clear()  # A stage keeps some of its rows in memory.

    def _stage(self, stream: Stream) -> ClusterStage | CampaignStage:
        if stream not in self._stages:
            self._stages[stream] = self._topology.stage(stream, self.table)
        return self._stages[stream]
