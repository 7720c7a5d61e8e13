"""Every detection threshold, with its unit and its reason.

docs/detection.md defines the terms. A *score* is the local DTW's: up to 40 points for each frame
on which two signatures agree. A *frame* is 32 ms. The scenarios in `tests/detect/rules/` switch
each threshold off in turn, and show what goes wrong without it. A new threshold needs one too.

The geometry of the features themselves, such as band counts and window lengths, is not here. It is
part of the state format, and stands beside the code in `features/`.
"""

# What counts as speech (features/analysis.py, tones.py, harmonics.py, sketch.py).

PURE_TONE_DB = 22
"""dB. A sound whose two strongest peaks are this far above all the rest of it is a tone."""

STEADY_TONE_DRIFT = 0.06
"""From 0 for frequencies that never move to 1 for noise. A voice drifts more than a chime does."""

VOICED_RIPPLE_DB = 2.1
"""dB between neighbouring bands, on average. Harmonics give more, and noise gives less."""

CLICK_DB = 20
"""dB. A moment that stands this far above most of its frame is a click, and not a voice."""

BURST_DB = 6
"""dB above the speech. Louder noise is taken out, or the keys would be anchored in it."""

SKETCH_RANGE_DB = 30
"""dB under the speech. Quieter frames are left out of the sketch, whose evidence they dilute."""

REFERENCE_RANK = 8
"""Frames. A clip's level is at most that of its 8th loudest frame, so a yelp cannot set it."""

FAINT_DB = 42
"""dB under that level. Anything fainter is hidden, because a probe's own noise changes it."""

NOISE_MARGIN = 32.0
"""Times a band's steady noise power. Speech that is not this far above the noise is hidden."""

SHORT_CLIP_FRAMES = 25
"""Frames. A shorter clip may have no pause, so its quiet frames are not trusted to be noise."""

PADDING_DB = 70
"""dB under the clip's level. Quieter frames are padding, and say nothing of the clip's noise."""

SPEECH_FRAMES = 4
"""Voiced frames, with three or more harmonics. With fewer, a clip is silence, noise or a tone."""

# When one query is a copy of another (stages/cluster/copies.py, matching/).

WAVEFORM_Z = 10
"""Standard deviations of the sketches' correlation. A person's repeats stay under 8.5."""

ALIKE_SCORE = 20
"""Score. Clips that reach it may be the same words: they count as repeats."""

MATCH_SCORE = 300
"""Score. The default of `match_score`: people who repeat a phrase almost never reach it."""

CLOSE_SCORE = 190
"""Score. The default of `close_score`: from here to a match is a close call, to be examined."""

SCORE_PER_REPEAT = 6
"""Score that is added to both of those, for each other row of the bucket that is alike.

The best of many genuine repeats scores higher than the best of few, and a practised speaker's can
score over 400. The bars rise to match, so that a customer who calls all day is not flagged. A key's
bucket holds too few of one person's queries to count them, so there it is assumed that an account
has `SPEAKER_BUCKET_ROWS` repeats, and that queries with no account have half as many.
"""

TIGHT_AGREEMENT = 0.75
"""From 0 for unrelated frames to 1 for equal ones. A close call that agrees this well is a match.

People cannot repeat themselves so exactly, and a very short clip cannot earn a higher score.
"""

STRAIGHT_SHARE = 0.95
"""Of a close call's DTW path. A copy keeps time, so this much of that lies on a straight line."""

STRAIGHT_TOLERANCE_FRAMES = 0.7
"""Frames from that line. A path moves in whole frames, so even a copy's is not exactly on it."""

SHIFT_GAIN = 120
"""Score that a query must gain against a rejected one, when its pitch or its order may change.

About one repeat in 100 by a practised speaker gains this much, and most copies whose speed wavers.
"""

SHIFT_SHARE = 0.125
"""Of a perfect copy's score. A long clip must gain this much, since it has more chances to.

A caller who says the same few words in a new order each time gains most.
"""

SHIFTED_COPIES = 3
"""Rejected queries against which it must gain that much. A practised speaker can manage two."""

CANDIDATES = 3
"""Earlier queries of one bucket that a new one is aligned with. This bounds its cost."""

EXCERPT_SCORE = 85
"""Score. Two excerpts that reach it always have their queries compared.

Between `ALIKE_SCORE` and this, the more excerpts of a bucket are alike, the higher the bar. Where
everybody says one passphrase, a low bar would have each query compared with a dozen others.
"""

PAPER_DISTANCE = 1.5
"""FastDTW distance for each frame of both clips. The default of `paper_distance`."""

# What a bucket keeps (stages/cluster/eviction.py).

KEY_BUCKET_ROWS = 16
"""Rows. A posting is compared with every row of its bucket, so this bounds a query's cost."""

SPEAKER_BUCKET_ROWS = 48
"""Rows. An account's bucket is larger, to outlast genuine queries that are sent between probes."""

FRAMES_PER_ROW = 128
"""Frames, on average. Long clips fill a bucket sooner, so cost grows only with a query's length."""

FEWEST_ROWS = 4
"""Rows that stay however long they are, so that probing with long clips is still seen."""

FLOOD_COPIES = 3
"""Earlier copies of a recording that a flooded bucket keeps.

The newest copies match the next query as well as a full bucket would, and cost far less. One would
be too few, since a disguised query matches only some.
"""

FLOOD_SHARE = 0.5
"""Of an earlier query. A match that spans less replaces nothing: it may be a shared prompt."""

# Retries and replays (stages/cluster/same_audio.py, stages/campaign/audio_uses.py, findings.py).

RETRY_MS = 5 * 60_000
"""Milliseconds. A recording at one account this soon, from no other call or source, is a retry."""

MAX_RETRIES = 10
"""Retries that count as one attempt. Clients give up long before, so any more are replays."""

HOLD_MS = 60_000
"""Milliseconds for which a replay's alert waits, if one late retry could still explain it."""

# Patterns at one account (stages/cluster/pairs.py).

PAIR_SHARE = 0.5
"""Of the earlier clip, that a tight match must span to be a pair. A shared prompt spans less."""

PAIRS_IN_A_BURST = 4
"""Separate pairs within `BURST_QUERIES`. An honest retry through another encoder makes one."""

BURST_QUERIES = 16
"""An account's latest queries. Pairs that are spread more thinly are not a burst."""

PAIRS_IN_A_BUCKET = 8
"""Separate pairs in an account's whole bucket, for an attacker who spaces them out."""

# Runs of unchecked or rejected queries (stages/cluster/runs.py, stages/campaign/notices.py).

RUN_QUERIES = 30
"""Queries, if they are most of the latest. A muted microphone or a cold makes fewer."""

CLIMB_SHARE = 0.9
"""Of the pairs of an early and a late score, in which the late one is higher.

With ten of each, scores that only wander reach this about once in a thousand.
"""

BROKEN_CLIENT_ACCOUNTS = 3
"""Accounts that are that blind, or share that many queries. They have one finding between them."""

# Shared prompts (stages/campaign/prompts.py, sharing.py, review.py, matching/shared_audio.py).

ECHO_DB = 12
"""dB under a clip's loud voiced frames. A shared sound so much quieter is an echo."""

VOICE_SHARE = 0.15
"""Of a shared sound, that must be voiced and no echo. With less, it is a noise on the line."""

REJECTED_RUN = 12
"""Rejections, less acceptances, in a run of queries that share a sound. That sound is an attack's.

If one honest caller in five were rejected, a prompt would have such a run once in 17 million calls.
"""

PROMPT_ACCOUNTS = 5
"""Accounts that must share a sound before it is cut out of every match as a prompt."""

PROMPTS_KEPT = 32
"""Prompts for each tenant. Every match is compared with each, so this bounds its cost."""

PROMPT_SHARE = 0.5
"""Of each clip. A shared sound that takes up this much is the recording itself, and no prompt.

A short clip's is still a prompt if both callers have speech of their own, and both were accepted.
"""

WHOLE_SHARE = 0.75
"""Of a long clip. A replay must be seen to span this much, or it may be only a long prompt."""

PROMPT_PARTS = 3
"""Separate stretches of one clip in which a shared sound is looked for. A prompt may loop."""

BLUR_FRAMES = 3
"""Frames that are cut on each side of a prompt, so that its edges do not make callers look alike.

The STFT's window smears a sound, and the stretch that is found stops a little short of its ends.
"""

OWN_SPEECH_BANDS = 400
"""Marked bands of voiced frames. With fewer beside a shared sound, that sound is no prompt.

With under a quarter as many, the shared sound is all the speech there is, and may be a replay.
"""

SPREAD_ANCHORS = 12
"""Anchored keys. With this many, the keys that two clips share show how much of them is alike."""

CLEAN_AGREEMENT = 0.68
"""From 0 to 1. Below it a match may be reverberant, and the rest may be only the room's tail."""

UNRELATED_AGREEMENT = 0.15
"""From 0 to 1. Unrelated speech agrees less. A noisy copy agrees more, even outside a match."""

# Findings (stages/campaign/campaigns.py, stages/campaign/flag_rate.py).

OPENS_AT = 3
"""Attempts. Two may be an honest retry through another encoder, so probing opens at the third."""

CONFIRMED_ABOVE = 10
"""Attempts. This is the paper's cluster size: `paper` opens above it, and `default` turns high."""

ONE_SHOT_ODDS = 1e-4
"""Probability. An account's one-shot flags page somebody only if they are this unlikely."""

ONE_SHOT_CORRELATION = 0.1
"""Between one customer's trials. False flags bunch in customers with a poor enrolment or line."""

ONE_SHOT_CHECKS = 64
"""An account's latest checks that are weighed, so that a long clean past cannot hide a run."""
