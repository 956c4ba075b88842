"""The features of a first round, which need no model."""

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from zipssl.audio.fbank import POWER_FLOOR, mel_filters, power_spectrum

Frames = NDArray[np.float32]  # (frames, width)

_NUM_BINS = 23
_NUM_CEPSTRA = 13
_CONTEXT_FRAMES = 2  # on each side
_COMPRESSION = 0.1  # a root gives less weight than the logarithm to the noise in the quietest bands
_LIFTER = (1 + 11 * np.sin(np.pi * np.arange(_NUM_CEPSTRA) / 22)).astype(np.float32)

CEPSTRA_WIDTH = _NUM_CEPSTRA * (2 * _CONTEXT_FRAMES + 1)
MFCC_WIDTH = _NUM_CEPSTRA * 3


def stacked_cepstra(samples: NDArray[np.float32]) -> Frames:
    """At 50 Hz, on the encoder's frames. Each band is relative to its own mean, which removes gain and channel."""
    energies = power_spectrum(samples, snip_edges=False) @ mel_filters(_NUM_BINS, 60.0, 7600.0) + POWER_FLOOR
    compressed = (energies / energies.mean(axis=0)) ** _COMPRESSION
    cepstra = _cosine_transform(compressed - compressed.mean(axis=0))
    paired = cepstra[: len(cepstra) // 2 * 2].reshape(-1, 2, _NUM_CEPSTRA).mean(axis=1)
    return np.hstack(_shifted(paired, _CONTEXT_FRAMES))


def fairseq_mfcc(samples: NDArray[np.float32]) -> Frames:
    """At 100 Hz: Kaldi's 13 liftered cepstra with their first and second differences, not normalised."""
    energies = power_spectrum(samples, snip_edges=True) @ mel_filters(_NUM_BINS, 20.0, 8000.0)
    cepstra = _cosine_transform(np.log(np.maximum(energies, POWER_FLOOR))) * _LIFTER
    slopes = _slopes(cepstra)
    return np.hstack([cepstra, slopes, _slopes(slopes)])


def _cosine_transform(bands: Frames) -> Frames:
    return scipy.fft.dct(bands, norm="ortho", axis=1)[:, :_NUM_CEPSTRA]


def _slopes(frames: Frames) -> Frames:
    back_two, back_one, _, ahead_one, ahead_two = _shifted(frames, 2)
    return (ahead_one - back_one + 2 * (ahead_two - back_two)) / 10


def _shifted(frames: Frames, reach: int) -> list[Frames]:
    """`frames` at every offset from -reach to reach, with the edges repeated."""
    padded = frames[np.arange(-reach, len(frames) + reach).clip(0, len(frames) - 1)]
    return [padded[start : start + len(frames)] for start in range(2 * reach + 1)]
