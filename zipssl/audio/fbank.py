"""The log-mel filterbank that sherpa-onnx computes, so that a deployed model sees what it was trained on."""

from functools import cache

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from zipssl.audio.rates import FBANK_HOP_SAMPLES, FBANK_WINDOW_SAMPLES, NUM_MEL_BINS, SAMPLE_RATE

FFT_SIZE = 512
POWER_FLOOR = float(np.finfo(np.float32).eps)
EDGE_SAMPLES = (FBANK_WINDOW_SAMPLES - FBANK_HOP_SAMPLES) // 2  # how far a window reaches past each end of its hop
_PREEMPHASIS = 0.97
_POVEY_WINDOW = (np.hanning(FBANK_WINDOW_SAMPLES) ** 0.85).astype(np.float32)
_BLOCK_FRAMES = 256  # keeps the intermediate arrays in the processor's cache


def fbank(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """(samples,) at 16 kHz in [-1, 1] -> ((samples + 80) // 160, 80)."""
    energies = power_spectrum(samples, snip_edges=False) @ mel_filters()
    return np.log(np.maximum(energies, POWER_FLOOR))


def power_spectrum(samples: NDArray[np.float32], snip_edges: bool) -> NDArray[np.float32]:
    """Kaldi's framing, (frames, 256). With `snip_edges` only whole windows count; without, the edges are mirrored."""
    samples, hop, width = np.asarray(samples, dtype=np.float32), FBANK_HOP_SAMPLES, FBANK_WINDOW_SAMPLES
    count = (len(samples) - width) // hop + 1 if snip_edges else (len(samples) + hop // 2) // hop
    if count <= 0:
        return np.zeros((0, FFT_SIZE // 2), dtype=np.float32)
    if not snip_edges:
        samples = np.pad(samples, (EDGE_SAMPLES, width), mode="symmetric")
    windows = np.lib.stride_tricks.sliding_window_view(samples, width)[::hop][:count]
    power = np.empty((count, FFT_SIZE // 2), dtype=np.float32)
    for start in range(0, count, _BLOCK_FRAMES):
        spectrum = spectra(windows[start : start + _BLOCK_FRAMES])
        power[start : start + _BLOCK_FRAMES] = spectrum.real**2 + spectrum.imag**2
    return power


def spectra(windows: NDArray[np.floating]) -> NDArray[np.complexfloating]:
    """(frames, 400) -> complex (frames, 256), in the windows' own precision."""
    windows = windows - windows.mean(axis=1, keepdims=True)
    # The window's first value is 0, so the first sample needs no pre-emphasis.
    padded = np.zeros((len(windows), FFT_SIZE), dtype=windows.dtype)
    padded[:, 1:FBANK_WINDOW_SAMPLES] = (windows[:, 1:] - _PREEMPHASIS * windows[:, :-1]) * _POVEY_WINDOW[1:]
    return scipy.fft.rfft(padded)[:, :-1]


@cache
def mel_filters(bins: int = NUM_MEL_BINS, low_hz: float = 20.0, high_hz: float = 7600.0) -> NDArray[np.float32]:
    """(256, bins): triangles of height 1, evenly spaced in mel."""
    edges = np.linspace(_mel(low_hz), _mel(high_hz), bins + 2)
    mels = _mel(np.arange(FFT_SIZE // 2) * SAMPLE_RATE / FFT_SIZE)
    return np.maximum(0, 1 - np.abs(mels[:, None] - edges[1:-1]) / (edges[1] - edges[0])).astype(np.float32)


def _mel(hz: float | NDArray[np.float64]) -> NDArray[np.float64]:
    return 1127 * np.log1p(np.asarray(hz) / 700)
