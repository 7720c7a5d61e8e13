"""Everything that `default` takes from one mono signal, in the order in which it is worked out."""

from typing import NamedTuple

from dejavox import thresholds
from dejavox.audio import Samples
from dejavox.features import harmonics, tones
from dejavox.features.clip import Clip
from dejavox.features.fbank import WINDOW, telephone_fbank
from dejavox.features.harmonics import Speech
from dejavox.features.narrowband import narrowband
from dejavox.features.short_stft import short_stft, sustained_frames
from dejavox.features.signature import signature
from dejavox.features.sketch import sketch


class Analysis(NamedTuple):
    speech: Speech
    """For anchored keys."""
    clip: Clip


def analyse(wideband: Samples) -> Analysis | None:
    """None if, once its tones are silenced, the signal holds no voiced speech."""
    if len(wideband) < WINDOW:
        return None
    samples = narrowband(wideband)
    spectra = short_stft(samples)
    if (silenced := tones.without_tones(samples, spectra)) is not None:
        # The silence that now stands for the tones says nothing about the line's noise.
        samples, spectra = silenced, short_stft(silenced)._replace(noise=spectra.noise)
        if spectra.power.sum(axis=1).max() < thresholds.NOISE_MARGIN * spectra.noise.sum():
            return None
    telephone = telephone_fbank(samples)
    sustained = sustained_frames(spectra.power, len(telephone), thresholds.CLICK_DB)
    speech = harmonics.speech(telephone, sustained)
    if speech is None or speech.voiced.sum() < thresholds.SPEECH_FRAMES:
        return None
    clip = Clip(signature(speech.energies), sketch(spectra, speech))
    return Analysis(speech, clip)
