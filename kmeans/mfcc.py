"""Features for the first round of labels, which need no model: normalised cepstra, or fairseq's MFCC."""

import numpy as np
import scipy.fft

from kmeans.config import FeatureConfig
from kmeans.features import FeatureExtractor, Frames, Waveform
from zipssl.audio.fbank import POWER_FLOOR, mel_filters, power_spectrum

_NUM_BINS = 23
_NUM_CEPSTRA = 13
_CONTEXT_FRAMES = 2  # on each side
_COMPRESSION = 0.1  # a root gives less weight than the logarithm to the noise in the quietest bands
_LIFTER = (1 + 11 * np.sin(np.pi * np.arange(_NUM_CEPSTRA) / 22)).astype(np.float32)
_STACKED_WIDTH = _NUM_CEPSTRA * (2 * _CONTEXT_FRAMES + 1)


def stacked_cepstra(samples: Waveform) -> Frames:
    """At 50 Hz. Each band is divided by its mean over the cut, which removes gain and channel."""
    energies = power_spectrum(samples, snip_edges=False) @ mel_filters(_NUM_BINS, 60.0, 7600.0) + POWER_FLOOR
    compressed = (energies / energies.mean(axis=0)) ** _COMPRESSION
    cepstra = _dct(compressed - compressed.mean(axis=0))
    paired = cepstra[: len(cepstra) // 2 * 2].reshape(-1, 2, _NUM_CEPSTRA).mean(axis=1)
    return np.hstack(_shifted(paired, _CONTEXT_FRAMES))


def fairseq_mfcc(samples: Waveform) -> Frames:
    """At 100 Hz: Kaldi's 13 liftered cepstra with their deltas and delta-deltas, not normalised."""
    energies = power_spectrum(samples, snip_edges=True) @ mel_filters(_NUM_BINS, 20.0, 8000.0)
    cepstra = _dct(np.log(np.maximum(energies, POWER_FLOOR))) * _LIFTER
    deltas = _deltas(cepstra)
    return np.hstack([cepstra, deltas, _deltas(deltas)])


CEPSTRA = FeatureExtractor(FeatureConfig("cepstra"), 50, _STACKED_WIDTH, lambda cuts: list(map(stacked_cepstra, cuts)))
MFCC = FeatureExtractor(FeatureConfig("mfcc"), 100, 3 * _NUM_CEPSTRA, lambda cuts: list(map(fairseq_mfcc, cuts)))


def _dct(bands: Frames) -> Frames:
    return scipy.fft.dct(bands, norm="ortho", axis=1)[:, :_NUM_CEPSTRA]


def _deltas(frames: Frames) -> Frames:
    back_two, back_one, _, ahead_one, ahead_two = _shifted(frames, 2)
    return (ahead_one - back_one + 2 * (ahead_two - back_two)) / 10


def _shifted(frames: Frames, context: int) -> list[Frames]:
    """`frames` at every offset from -context to context, with the edges repeated."""
    padded = frames[np.arange(-context, len(frames) + context).clip(0, len(frames) - 1)]
    return [padded[start : start + len(frames)] for start in range(2 * context + 1)]
