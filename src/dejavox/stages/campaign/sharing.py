"""Judges what a match is evidence of, from what its two queries share and what they do not."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavox import thresholds
from dejavox.features.clip import Clip
from dejavox.matching import shared_audio
from dejavox.matching.shared_audio import Overlap, Remainder
from dejavox.rules import Rules
from dejavox_schemas.internal import QueryInfo

# Frames: 6 s, of the 8 s that a match carries at most.
_LONGER_THAN_A_PROMPT = 192
# Keys that are within this share of a clip of each other are neighbours.
_NEIGHBOUR_SHARE = 0.4


class Sharing(Enum):
    RECORDING = auto()
    """One waveform is all the speech of a query. A second use is enough to be a replay."""
    COPY = auto()
    """The queries look like copies, but it takes a third to be sure."""
    COPY_OR_PROMPT = auto()
    """One account's queries share a part. That counts as a copy, until it is known as a prompt."""
    BACKGROUND = auto()
    """They share a prompt, an echo or a noise, beside whatever each caller says."""


class Side(NamedTuple):
    """One query of a match, and the stretch of it that the match carries."""

    query: QueryInfo
    clip: Clip


def judge(new: Side, old: Side, shared: Overlap, rules: Rules) -> Sharing:
    """`shared` is in the callers' own voices."""
    # The verifier accepts most callers who carry a prompt, and few probes. And a prompt is heard at
    # many accounts, where probes behind a decoy may all be at one.
    both_accepted = bool(new.query.accepted and old.query.accepted)
    may_be_probes = is_one_account(new.query, old.query) and not both_accepted
    if _only_one_channel_is_shared(new.query, old.query):
        is_probe = may_be_probes and not _has_an_unaltered_channel(new.query, old.query)
        return Sharing.COPY_OR_PROMPT if is_probe else Sharing.BACKGROUND

    key_span = _shared_key_span(new.query, old.query)
    if key_span >= thresholds.WHOLE_SHARE:
        return Sharing.RECORDING if shared.has_same_waveform else Sharing.COPY
    rest = shared_audio.remainder(new.clip, old.clip, shared, rules)
    sees_enough = _sees_enough(new, rest) or _sees_enough(old, rest)
    own_bands = _own_bands(rest)
    looks_clean = shared.agreement >= thresholds.CLEAN_AGREEMENT
    if looks_clean and not sees_enough and _are_long(new.query, old.query):
        # A clean copy would share its keys all along. If it does not, the unseen parts differ.
        own_bands = np.inf if key_span < thresholds.PROMPT_SHARE else own_bands
    if own_bands < thresholds.OWN_SPEECH_BANDS / 4:
        return Sharing.RECORDING if shared.has_same_waveform and sees_enough else Sharing.COPY

    # A room's tail matches nothing, and can be a third of a reverberant copy.
    tail_bands = 0 if looks_clean else new.clip.voiced_bands / 3
    shortest = min(new.query.frame_count, old.query.frame_count)
    is_minor = max(rest.shared_frames / shortest, key_span) < thresholds.PROMPT_SHARE
    has_own_speech = own_bands >= max(thresholds.OWN_SPEECH_BANDS, tail_bands)
    if has_own_speech and (is_minor or both_accepted):
        return Sharing.COPY_OR_PROMPT if may_be_probes else Sharing.BACKGROUND
    return Sharing.COPY


def is_one_account(a: QueryInfo, b: QueryInfo) -> bool:
    return bool(a.speaker) and a.speaker == b.speaker


def _sees_enough(side: Side, rest: Remainder) -> bool:
    """Whether the match carries most of the query, or shares more than a prompt would."""
    is_whole = side.clip.frame_count >= thresholds.WHOLE_SHARE * side.query.frame_count
    return is_whole or rest.shared_frames >= _LONGER_THAN_A_PROMPT


def _own_bands(rest: Remainder) -> float:
    """How much unrelated speech of its own each clip has, at least."""
    if rest.agreement >= thresholds.UNRELATED_AGREEMENT:
        return 0
    return min(rest.new.voiced_bands, rest.old.voiced_bands)


def _are_long(*queries: QueryInfo) -> bool:
    return all(len(_keys(query.anchor_keys)) >= thresholds.SPREAD_ANCHORS for query in queries)


def _only_one_channel_is_shared(a: QueryInfo, b: QueryInfo) -> bool:
    """Whether the queries have two parties, and the other party differs between them.

    It takes two keys to share a channel, because people who say one phrase may have one in common.
    """
    fewest, most = sorted((len(a.channel_keys), len(b.channel_keys)))
    if fewest < 2:
        # A caller who says nothing leaves only the prompt, which a machine plays unaltered.
        return most >= 2 and _has_an_unaltered_channel(a, b)
    others = _keys(b"".join(channel.anchor_keys for channel in b.channel_keys))
    return sum(int(np.isin(_keys(c.anchor_keys), others).sum()) >= 2 for c in a.channel_keys) < 2


def _has_an_unaltered_channel(a: QueryInfo, b: QueryInfo) -> bool:
    return any(x.loudest_hash == y.loudest_hash for x in a.channel_keys for y in b.channel_keys)


def _shared_key_span(a: QueryInfo, b: QueryInfo) -> float:
    """For long clips, the share of `a` over which it has keys in common with `b`.

    Two clips may have a key in common by chance, so one that is far from the rest is left out.
    """
    if not _are_long(a, b):
        return 0.0
    keys, others = _keys(a.anchor_keys), _keys(b.anchor_keys)
    common = np.flatnonzero(np.isin(keys, others))
    has_neighbour = np.diff(common) <= _NEIGHBOUR_SHARE * len(keys)
    firsts, lasts = common[:-1][has_neighbour], common[1:][has_neighbour]
    return float(lasts[-1] - firsts[0] + 1) / len(keys) if len(firsts) else 0.0


def _keys(packed: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(packed, "<u4")
