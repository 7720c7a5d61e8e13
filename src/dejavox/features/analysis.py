"""The `default` profile's feature extraction pipeline for one mono signal."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavox.audio import Samples
from dejavox.features import harmonics, tones
from dejavox.features.clip import Clip
from dejavox.features.fbank import WINDOW, telephone_fbank
from dejavox.features.harmonics import Speech
from dejavox.features.narrowband import narrowband
from dejavox.features.short_stft import short_stft, sustained_frames
from dejavox.features.signature import signature
from dejavox.features.sketch import sketch
from dejavox.thresholds import DEFAULT, Thresholds


class Analysis(NamedTuple):
    speech: Speech
    """The input from which the anchored keys are computed."""
    clip: Clip


def analyse(wideband: Samples, thresholds: Thresholds = DEFAULT) -> Analysis | None:
    """Compute a signal's features, or None if it holds no voice apart from tones."""
    if len(wideband) < WINDOW:
        return None
    samples = narrowband(wideband)
    spectra = short_stft(samples)
    intact: NDArray[np.bool_] | bool = True
    if (silenced := tones.without_tones(samples, spectra, thresholds)) is not None:
        intact = tones.intact_frames(samples, silenced)
        # The silence that now stands for the tones says nothing about the line's noise.
        samples, spectra = silenced, short_stft(silenced)._replace(noise=spectra.noise)
        if spectra.power.sum(axis=1).max() < thresholds.noise_margin * spectra.noise.sum():
            return None
    telephone = telephone_fbank(samples)
    sustained, over_noise = sustained_frames(
        spectra.power, spectra.noise, len(telephone), thresholds.click_db
    )
    speech = harmonics.speech(telephone, thresholds, sustained, over_noise, intact)
    if speech is None or np.count_nonzero(speech.voiced) < thresholds.speech_frames:
        return None
    clip = Clip(signature(speech.energies), sketch(spectra, speech, thresholds))
    return Analysis(speech, clip)
