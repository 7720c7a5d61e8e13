"""Every detection threshold, with its unit and its reason.

docs/detection.md defines the terms. A *score* is the local DTW's: up to 40 points for each frame
on which two signatures agree. A *frame* is 32 ms. The scenarios in `tests/detect/rules/` switch
each threshold off in turn, and show what goes wrong without it. A new threshold needs one too.

Two kinds of constant stand beside their code instead. The geometry of the features, such as band
counts and window lengths, is part of the state format. The local DTW's weights define the unit in
which scores are given here.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Thresholds:
    """The values that detection is given. Use `dataclasses.replace` to try other ones."""

    # What counts as speech.

    pure_tone_db: float = 22
    """dB. A sound whose two strongest peaks are this far above all the rest of it is a tone."""

    steady_tone_drift: float = 0.06
    """From 0 for frequencies that never move to 1 for noise.

    A voice drifts more than a chime does.
    """

    voiced_ripple_db: float = 2.1
    """dB between neighbouring bands, on average. Harmonics give more, and noise gives less."""

    movement_db: float = 3.0
    """dB in the average band. Where harmonics are scarce, a voice's envelope changes this much.

    That is between frames that do not overlap. Noise through a fixed filter changes by about half.
    """

    harmonic_share: float = 1 / 3
    """Of a clip's loud frames. If this many have harmonics, the rest are not searched for movement.

    They are consonants, or the line's noise.
    """

    click_db: float = 20
    """dB. A moment that stands this far above most of its frame is a click, and not a voice."""

    burst_db: float = 6
    """dB above the speech. Louder noise is taken out, or the keys would be anchored in it."""

    sketch_range_db: float = 30
    """dB under the speech.

    Quieter frames are left out of the sketch, whose evidence they dilute.
    """

    reference_rank: int = 8
    """Frames. A clip's level is at most that of its 8th loudest frame, so a yelp cannot set it.

    The Ad-LSH key is a hash of those 8 frames, so changing this also changes the stored keys.
    """

    faint_db: float = 42
    """dB under that level. Anything fainter is hidden, because a probe's own noise changes it."""

    noise_margin: float = 32.0
    """Times a band's steady noise power. Speech that is not this far above the noise is hidden."""

    short_clip_frames: int = 25
    """Frames. A shorter clip may have no pause, so its quiet frames are not trusted to be noise."""

    padding_db: float = 70
    """dB under the clip's level.

    Quieter frames are padding, and say nothing of the clip's noise.
    """

    speech_frames: int = 4
    """Voiced frames, with three or more harmonics or with a moving envelope.

    With fewer, a clip is silence, noise or a tone.
    """

    # When one query is a copy of another.

    match_score: float = 300
    """Strength of a sure match, which pages. No repeat of a phrase is known to have reached it."""

    close_score: float = 190
    """Strength of a likely match, which only makes a query suspect. Very few repeats reach it."""

    score_per_doubling: float = 10
    """Strength added to `close_score` each time the number of a caller's stored repeats doubles.

    The best of many repeats is closer than the best of few. A key's bucket holds too few of one
    person's queries to count them, so there it is assumed that an account has `speaker_bucket_rows`
    repeats, and that queries with no account have half as many.
    """

    standard_score: float = 745
    """A clip's score against itself, at which score and strength are equal: 0.6 s of speech."""

    longest_score: float = 3_000
    """A clip's score against itself. Longer clips count as this, since repeats score no higher."""

    score_per_z: float = 30
    """Strength for each unit of z. A z of 10 is sure, and a person's repeats stay under 8.5."""

    short_stretch_cost: float = 20
    """Taken off the z of a short stretch, divided by its number of 16 ms words.

    The best of several short stretches of a repeat correlates better than the whole does.
    """

    short_stretch_support: float = 1.5
    """Times the signatures' score. A short stretch keeps that much strength, or else half its own.

    Two clear voices whose pitch happens to glide alike for 0.2 s correlate well, but score little.
    """

    trial_z: float = 4.5
    """Standard deviations.

    Sketches are correlated in full only if a quarter second reaches this.
    """

    rival_lags: int = 8
    """Lags of 0.25 ms. A second peak that is nearer than any pitch period is part of the first."""

    rival_weight: float = 0.6
    """Share of the second-highest peak that is taken off z.

    A steady pitch gives a comb of peaks.
    """

    highest_rival: float = 14.0
    """Standard deviations. A higher second peak is an echo of the copy, and counts as only this.

    If a third peak is higher too, the pitch does not move, and the second counts in full.
    """

    stretch_agreement: float = 1 / 3
    """Share of the typical agreement of two sketches.

    The shared stretch ends where it falls lower.
    """

    path_trim: float = 0.05
    """Share of a DTW path's score that is left off each end, where the path wanders through
    silence.
    """

    alike_score: float = 20
    """Score. Clips that reach it may be the same words: they count as repeats."""

    beyond_doubt: float = 1.5
    """Times `match_score`. Harmonics that are weaker than this must also keep time, to be sure."""

    straight_share: float = 0.9
    """Of a FastDTW path. A copy keeps time, so this much of its path lies on a straight line."""

    straight_tolerance_frames: float = 0.7
    """Frames from that line.

    A path moves in whole frames, so even a copy's is not exactly on it.
    """

    timing_frames: int = 64
    """Frames that FastDTW is given. This bounds its cost."""

    shift_steps: int = 7
    """Pitch steps of 3% each way. Two copies that each differ by a tenth are a fifth apart."""

    pitch_searches: int = 2
    """Earlier queries of one bucket against which every pitch is tried. This bounds the cost."""

    wavering_frames: int = 48
    """Frames in which a wavering speed or a new order is sought. More would favour repeats."""

    steady_share: float = 0.4
    """Of the score at a steady pitch. It is taken off the score at a wavering one."""

    disguise_gain: float = 120
    """Score that a query must gain against a rejected one, when its pitch or its order may change.

    About one repeat in 100 by a practised speaker gains this much, and most disguised probes do.
    """

    disguise_share: float = 0.125
    """Of a perfect copy's score. A long clip must gain this much, since it has more chances to.

    A caller who says the same few words in a new order each time gains most.
    """

    disguised_copies: int = 3
    """Rejected queries against which it must gain that much. A practised speaker can manage two."""

    candidates: int = 3
    """Earlier queries of one bucket that a new one is aligned with. This bounds its cost."""

    excerpt_score: float = 85
    """Score. Two excerpts that reach it always have their queries compared.

    Between `alike_score` and this, the more excerpts of a bucket are alike, the higher the bar.
    Where everybody says one passphrase, a low bar would have each query compared with a dozen
    others.
    """

    paper_distance: float = 1.5
    """FastDTW distance for each frame of both clips, under which the `paper` profile has a match.
    """

    # What a bucket keeps.

    key_bucket_rows: int = 16
    """Rows. A posting is compared with every row of its bucket, so this bounds a query's cost."""

    speaker_bucket_rows: int = 48
    """Rows.

    An account's bucket is larger, to outlast genuine queries that are sent between probes.
    """

    frames_per_row: int = 128
    """Frames, on average.

    Long clips fill a bucket sooner, so cost grows only with a query's length.
    """

    fewest_rows: int = 4
    """Rows that stay however long they are, so that probing with long clips is still seen."""

    flood_copies: int = 3
    """Earlier copies of a recording that a flooded bucket keeps.

    The newest copies match the next query as well as a full bucket would, and cost far less. One
    would be too few, since a disguised query matches only some.
    """

    flood_share: float = 0.5
    """Of an earlier query. A match that spans less replaces nothing: it may be a shared prompt."""

    # Retries and replays.

    retry_ms: int = 5 * 60_000
    """Milliseconds.

    A recording at one account this soon, from no other call or source, is a retry.
    """

    max_retries: int = 10
    """Retries that count as one attempt. Clients give up long before, so any more are replays."""

    hold_ms: int = 60_000
    """Milliseconds for which a replay's alert waits, if one late retry could still explain it."""

    # Patterns at one account.

    pair_share: float = 0.5
    """Of the earlier clip, that a sure match must span to be a pair.

    A shared prompt spans less.
    """

    pairs_in_a_burst: int = 4
    """Separate pairs within `burst_queries`. An honest retry through another encoder makes one."""

    burst_queries: int = 16
    """An account's latest queries. Pairs that are spread more thinly are not a burst."""

    pairs_in_a_bucket: int = 8
    """Separate pairs in an account's whole bucket, for an attacker who spaces them out."""

    # Runs of unchecked or rejected queries.

    run_queries: int = 30
    """Failures among 59 consecutive queries, so a majority.

    A muted microphone or a cold makes fewer.
    """

    account_queries: int = 128
    """Queries, and also decisions, that an account's window keeps. This bounds a query's cost.

    A run spans at most 59. The rest is room for queries that arrive out of order.
    """

    climb_share: float = 0.9
    """Of the pairs of an early and a late score, in which the late one is higher.

    With ten of each, scores that only wander reach this about once in a thousand.
    """

    broken_client_accounts: int = 3
    """Accounts. When this many have mostly unreadable queries, one broken client is reported."""

    # Shared prompts.

    echo_db: float = 12
    """dB under a clip's loud voiced frames. A shared sound so much quieter is an echo."""

    voice_share: float = 0.15
    """Of a shared sound, that must be voiced and no echo. With less, it is a noise on the line."""

    rejected_run: int = 12
    """Rejections, less acceptances, in a run of queries that share a sound.

    That sound is an attack's.

    If one honest caller in five were rejected, a prompt would have such a run once in 17 million
    calls.
    """

    prompt_decisions: int = 32
    """Decisions that are kept for each prompt, among which such a run is looked for."""

    prompt_accounts: int = 5
    """Accounts that must share a sound before it is cut out of every match as a prompt."""

    prompts_tried: int = 16
    """The likeliest of a tenant's prompts, with which a match is compared. This bounds its cost."""

    leaking_prompts: int = 3
    """Different sounds that have opened calls in the window. With this many, a tenant's IVR leaks.

    One attack that hides its recording among other speech makes one such sound, or at most two.
    """

    silent_queries: int = 9
    """Queries at one account, in the window, that may hold nothing but a known prompt.

    A muted caller may be asked three times in each of three calls. Any more may be a search.
    """

    most_prompts: int = 4_096
    """Prompts and candidates for each tenant. This bounds the memory that its index takes."""

    prompt_share: float = 0.5
    """Of each clip. A shared sound that takes up this much is the recording itself, and no prompt.

    A short clip's is still a prompt if both callers have speech of their own, and both were
    accepted.
    """

    whole_share: float = 0.75
    """Of a long clip. A replay must be seen to span this much, or it may be only a long prompt."""

    prompt_parts: int = 3
    """Separate stretches of one clip in which a shared sound is looked for. A prompt may loop."""

    edge_bands: float = 2
    """Agreeing bands that each frame must average, above chance, to lengthen a shared stretch.

    A stretch crosses a pause to the rest of a prompt, but not to one frame that agrees by chance.
    """

    edge_loss: float = 64
    """Bands by which that agreement may fall short before the search ends: a pause of 1 s, or a
    syllable of unrelated speech. So a caller's answer between two prompts is not part of either."""

    blur_frames: int = 3
    """Frames that are cut on each side of a prompt, so that its edges do not make callers look
    alike.

    The STFT's window smears a sound, and the stretch that is found stops a little short of its
    ends.
    """

    own_speech_bands: int = 400
    """Marked bands of voiced frames. With fewer beside a shared sound, that sound is no prompt."""

    no_speech_share: float = 0.25
    """Of `own_speech_bands`.

    With less beside a shared sound, that sound is all the speech there is.
    """

    tail_share: float = 1 / 3
    """Of a reverberant copy. This much may be the room's tail, which matches nothing."""

    longest_prompt_frames: int = 192
    """Frames.

    A shared stretch of 6 s is taken for the recording itself, however long the clips are.
    """

    channel_keys: int = 2
    """Keys that a channel must share. People who say one phrase may have one key in common."""

    same_talker_share: float = 0.125
    """Of a channel's keys. Two channels that share more are two microphones on one talker."""

    neighbour_share: float = 0.4
    """Of a long clip.

    A shared key that is further than this from any other is a chance collision.
    """

    spread_anchors: int = 12
    """Anchored keys.

    With this many, the keys that two clips share show how much of them is alike.
    """

    clean_agreement: float = 0.68
    """From 0 to 1.

    Below it a match may be reverberant, and the rest may be only the room's tail.
    """

    unrelated_agreement: float = 0.15
    """From 0 to 1. Unrelated speech agrees less. A noisy copy agrees more, even outside a match."""

    # Findings.

    opens_at: int = 3
    """Attempts.

    Two may be an honest retry through another encoder, so probing opens at the third.
    """

    doubt_allowed: float = 0.25
    """Attempts. A likely match counts as part of an attempt, and probing may be this much short.

    One honest retry and one close repeat fall further short, and so page nobody.
    """

    confirmed_above: int = 10
    """Attempts.

    This is the paper's cluster size: `paper` opens above it, and `default` turns high.
    """

    one_shot_odds: float = 1e-4
    """Probability. An account's one-shot flags page somebody only if they are this unlikely."""

    one_shot_correlation: float = 0.1
    """Between one customer's trials.

    False flags bunch in customers with a poor enrolment or line.
    """

    one_shot_checks: int = 64
    """An account's latest checks that are weighed, so that a long clean past cannot hide a run."""


DEFAULT = Thresholds()
