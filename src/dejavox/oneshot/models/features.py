"""The features that exported WeSpeaker and TitaNet models take in place of a waveform."""

import kaldi_native_fbank
import librosa
import numpy as np
from numpy.typing import NDArray

from dejavox.audio import RATE, Samples


def wespeaker(x: Samples, bands: int) -> NDArray[np.float32]:
    """Compute mean-normalised Kaldi filter banks with a Hamming window. Shape (frames, bands)."""
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither = 0
    options.frame_opts.window_type = "hamming"
    options.mel_opts.num_bins = bands
    bank = kaldi_native_fbank.OnlineFbank(options)
    bank.accept_waveform(RATE, (x * 32768).tolist())
    bank.input_finished()
    frames = np.array([bank.get_frame(i) for i in range(bank.num_frames_ready)], np.float32)
    return np.asarray(frames - frames.mean(axis=0))


def titanet(x: Samples, bands: int) -> NDArray[np.float32]:
    """Compute NeMo's log mel spectrogram, with each band standardised. Shape (bands, frames)."""
    emphasised = np.append(x[:1], x[1:] - 0.97 * x[:-1])
    mel = librosa.feature.melspectrogram(
        y=emphasised,
        sr=RATE,
        n_fft=512,
        hop_length=160,
        win_length=400,
        window=np.hanning(400),
        n_mels=bands,
    )
    logs = np.log(mel + 2.0**-24)
    spread = logs.std(axis=1, ddof=1, keepdims=True) + 1e-5
    return np.asarray((logs - logs.mean(axis=1, keepdims=True)) / spread, np.float32)
