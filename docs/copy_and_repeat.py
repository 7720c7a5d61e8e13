"""Draws the picture in detection.md, from two takes of one phrase by one person.

python docs/copy_and_repeat.py FIRST SECOND docs/copy-and-repeat.png
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from dejavox.audio import RATE, effects
from dejavox.audio.decode import decode
from dejavox.features import harmonics, signature
from dejavox.features.fbank import FRAMES_PER_SECOND, fbank
from dejavox.matching.local_dtw import align


def loudest_part(path):
    clip, size = decode(Path(path).read_bytes()), 3 * RATE // 2
    energy = np.cumsum(np.square(clip, dtype=float))
    centre = np.searchsorted(energy, energy[-1] / 2)
    return np.pad(clip, size)[centre + size // 2 :][:size]


first, second = map(loudest_part, sys.argv[1:3])
copy = effects.through(effects.noise(first, 25, np.random.default_rng(0)), "g711")
clips = {"A recording": first, "A copy: noise, then G.711": copy, "The same person again": second}

figure = Figure(figsize=(9, 4.6), layout="constrained")
columns = figure.subplots(2, 3, sharex=True, sharey=True).T
original = signature.signature(harmonics.speech(fbank(first)[1]))
for (title, clip), (above, below) in zip(clips.items(), columns, strict=True):
    energies = fbank(clip)[1]
    packed = signature.signature(harmonics.speech(energies))
    place = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    place["extent"] = (0, len(energies) / FRAMES_PER_SECOND, 0, 64)
    levels = 10 * np.log10(energies / energies.max() + 1e-6)
    above.imshow(levels.T, cmap="Greys", **place)
    above.set_title(title, fontsize=11)
    # The signature stores band 4g + r at position 16r + g.
    signs = signature.unpack(packed).reshape(-1, 4, 16).transpose(0, 2, 1).reshape(-1, 64)
    below.imshow(signs.T, cmap=ListedColormap(["#2166ac", "white", "#e08214"]), **place)
    score = f": it scores {align(packed, original).score:.0f}" * (clip is not first)
    below.set_title(f"Its signature{score}", fontsize=11)
    below.set_xlabel("Seconds")
for axes in columns[0]:
    axes.set_ylabel("Mel band, 120 to 3,600 Hz")
figure.savefig(sys.argv[3], dpi=90)
