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
from dejavox.explain.evidence import between
from dejavox.features import signature
from dejavox.features.analysis import analyse
from dejavox.features.fbank import FRAMES_PER_SECOND, fbank
from dejavox.thresholds import DEFAULT


def loudest_part(path):
    clip, size = decode(Path(path).read_bytes()), 3 * RATE // 2
    energy = np.cumsum(np.square(clip, dtype=float))
    centre = np.searchsorted(energy, energy[-1] / 2)
    return np.pad(clip, size)[centre + size // 2 :][:size]


first, second = map(loudest_part, sys.argv[1:3])
copy = effects.through(effects.noise(first, 25, np.random.default_rng(0)), "g711")
clips = {"A recording": first, "A copy: noise, then G.711": copy, "The same person again": second}

figure = Figure(figsize=(9, 6.4), layout="constrained")
grid = figure.subplots(3, 3, sharey="row")
for (title, clip), (top, middle, bottom) in zip(clips.items(), grid.T, strict=True):
    energies, evidence = fbank(clip), between(clip, first, DEFAULT)
    place = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    place["extent"] = (0, len(energies) / FRAMES_PER_SECOND, 0, 64)
    top.imshow(10 * np.log10(energies / energies.max() + 1e-6).T, cmap="Greys", **place)
    top.set_title(title, fontsize=11)
    # The signature stores band 4g + r at position 16r + g.
    signs = signature.unpack(analyse(clip).clip.signature)
    signs = signs.reshape(-1, 4, 16).transpose(0, 2, 1).reshape(-1, 64)
    middle.imshow(signs.T, cmap=ListedColormap(["#2166ac", "white", "#e08214"]), **place)
    score = f": it scores {evidence.score:.0f}" * (clip is not first)
    middle.set_title(f"Its signature{score}", fontsize=11)
    middle.set_xlabel("Seconds")
    if clip is first:
        bottom.set_axis_off()
        continue
    lags_ms = (np.arange(len(evidence.z_by_lag)) - len(evidence.z_by_lag) / 2) / 4
    bottom.plot(lags_ms, evidence.z_by_lag, color="#2166ac", linewidth=0.8)
    bottom.set_title(f"Its sketch: z is {evidence.z:.0f}", fontsize=11)
    bottom.set_xlabel("Lag against the recording, ms")
    bottom.tick_params(labelleft=True)
for axes in grid[:2, 0]:
    axes.set_ylabel("Mel band, 120 to 3,600 Hz")
figure.savefig(sys.argv[3], dpi=90)
