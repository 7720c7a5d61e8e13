"""Takes each of the cluster stage's messages to the code that handles it."""

import hashlib

from dejavox.features.clip import Clip
from dejavox.features.signature import FRAME_BYTES
from dejavox.matching import local_dtw, paper, pitch_shift, shared_audio, timing, waveform
from dejavox.rules import Rules
from dejavox.stages.cluster import homes, key_bucket, referrals, results
from dejavox.stages.cluster.blind_spots import BlindSpots
from dejavox.stages.cluster.failures import Failures
from dejavox.stages.cluster.home_bucket import HomeBuckets
from dejavox.stages.cluster.homes import Homes, StoredQuery
from dejavox.stages.outputs import Output, Redelivered
from dejavox.state.table import Table
from dejavox_schemas.internal import (
    Answer,
    Awaited,
    Comparison,
    KeyKind,
    KeyPosting,
    Message,
    Posting,
    QueryInfo,
    Referral,
    Result,
    Watched,
)


class ClusterStage:
    def __init__(
        self, table: Table, rules: Rules, partition: int = 0, *, is_partial: bool = False
    ) -> None:
        """`is_partial` says that the table holds only the partition's latest history."""
        self._table, self._rules = table, rules
        self._homes = Homes(table, partition)
        self._blind_spots = BlindSpots(table, self._homes, rules)
        self._failures = Failures(table, self._homes, rules)
        self._buckets = HomeBuckets(
            table, self._homes, self._failures, rules, is_partial=is_partial
        )

    def process(self, message: Message, time_ms: int) -> list[Output]:
        """Matching goes by the queries' own times, so this stage has no use for ticks."""
        match message:
            case KeyPosting():
                return key_bucket.add(message, self._table, self._rules)
            case Posting():
                return self._on_posting(message)
            case Referral():
                return referrals.forward(message, self._homes, self._buckets)
            case Comparison():
                return referrals.compare(message, self._homes, self._rules)
            case Awaited():
                return results.add_query(message, self._table)
            case Result():
                return results.add_result(message, self._table)
            case Answer():
                return self._on_result(message.address.number, message.result)
        return []

    def _on_result(self, number: int, result: Result) -> list[Output]:
        is_first = self._is_undecided(number)
        outputs: list[Output] = [*self._homes.decide(number, result)]
        stored = self._homes.decided(number) if is_first else None
        if stored and stored.query.accepted is not None:
            outputs += self._count_decision(stored.query, number, is_checked=bool(stored.views))
        return outputs

    def _count_decision(self, query: QueryInfo, number: int, *, is_checked: bool) -> list[Watched]:
        is_covered = not is_checked and self._blind_spots.is_blind(query)
        return self._failures.count(query, number, is_covered=is_covered)

    def _is_undecided(self, number: int) -> bool:
        stored = self._homes.decided(number)
        return stored is not None and stored.query.accepted is None

    def _on_posting(self, posting: Posting) -> list[Output]:
        """The keys are filed from here, so that no referral can arrive before its query has."""
        query, number = posting.query, homes.number_of(posting.key, posting.query)
        bucket = b"" if posting.kind is KeyKind.QUERY else posting.key
        is_new = not self._homes.has(number)
        outputs: list[Output] = [] if is_new else [Redelivered()]
        if is_new:
            self._homes.put(number, StoredQuery(bucket, query, posting.views))
            if not posting.views:
                outputs += self._blind_spots.count_unchecked(query, number)
            else:
                self._blind_spots.count_checked(query)
        if posting.views and bucket:
            outputs += self._buckets.add(posting, number, is_new=is_new)
        # These follow the matches, which tell the campaign stage whether the query is a copy.
        if is_new:
            outputs += self._count_decision(query, number, is_checked=bool(posting.views))
        elif query.accepted is not None and self._is_undecided(number):
            # `dejavox serve` was asked first, and now the topic brings the verifier's decision.
            outputs += self._on_result(number, Result(b"", query.accepted, query.score))
        address = self._homes.address(number)
        for anchored in posting.anchored_keys:
            spot = anchored.spot
            excerpt = posting.views[spot.view][0][
                spot.start * FRAME_BYTES : spot.stop * FRAME_BYTES
            ]
            outputs.append(KeyPosting(anchored.key, address, query.time_ms, spot, excerpt))
        if posting.result_key:
            outputs.append(Awaited(posting.result_key, address))
        return outputs


def warm_up(rules: Rules) -> None:
    """Run the compiled loops once, so that no posting waits for the compiler."""
    frames = b"\xff" * 640
    if rules.profile == "paper":
        paper.is_similar(bytes(640), bytes(640), rules.paper_distance)
    else:
        clip = Clip(frames, b"\x80" * 64 + hashlib.shake_128().digest(1_024))
        waveform.correlate(clip, [clip], local_dtw.peaks(frames, [frames]))
        shared_audio.overlap(clip, clip)
        pitch_shift.scores(frames, frames)
        timing.keeps_time(frames, frames, local_dtw.align(frames, frames))
