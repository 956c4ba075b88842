"""What training hides or distorts in one utterance: spans of frames and channels, and the filterbank's shape."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zipcore.rates import NUM_MEL_BINS

# At a jitter of 1: about the spread between speakers, and between microphones.
_WARP_BINS = 3.0
_GAIN_AND_TILT_NATS = np.array([1.5, 0.7, 0.5, 0.3])
_WIDEST_BAND_BINS = 15
_BINS = np.arange(NUM_MEL_BINS, dtype=np.float32)
_ANGLES = np.pi * _BINS / (NUM_MEL_BINS - 1)


@dataclass(frozen=True)
class Corruption:
    mask_prob: float
    mask_length: int = 10
    mask_channel_prob: float = 0.0
    mask_channel_length: int = 64
    spectral_jitter: float = 0.0
    frequency_masks: int = 0

    @property
    def masked_share(self) -> float:
        """The share of a long utterance that is masked; less than `mask_prob`, because spans overlap."""
        return 1 - (1 - self.mask_prob / self.mask_length) ** self.mask_length

    def frame_mask(self, num_frames: int, rng: np.random.Generator, min_spans: int = 0) -> NDArray[np.bool_]:
        return span_mask(num_frames, self.mask_prob, self.mask_length, rng, min_spans)

    def channel_mask(self, num_channels: int, rng: np.random.Generator) -> NDArray[np.bool_]:
        return span_mask(num_channels, self.mask_channel_prob, self.mask_channel_length, rng)

    def distort(self, fbank: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float32]:
        """(frames, 80) -> the same, as another speaker and microphone might give it, less some bands."""
        if self.spectral_jitter:
            warp, *shape = rng.uniform(-1, 1, 1 + len(_GAIN_AND_TILT_NATS)) * self.spectral_jitter
            sources = np.clip(_BINS + warp * _WARP_BINS * np.sqrt(np.sin(_ANGLES).clip(0)), 0, NUM_MEL_BINS - 1)
            interpolation = np.maximum(0, 1 - np.abs(_BINS[:, None] - sources)).astype(np.float32)
            response = (shape * _GAIN_AND_TILT_NATS) @ np.cos(np.arange(len(shape))[:, None] * _ANGLES)
            fbank = fbank @ interpolation + response.astype(np.float32)
        if self.frequency_masks:
            fbank = fbank.copy()
            for width in rng.integers(_WIDEST_BAND_BINS + 1, size=self.frequency_masks):
                band = fbank[:, (low := rng.integers(NUM_MEL_BINS - width + 1)) : low + width]
                band[:] = band.mean(axis=0)
        return fbank


def span_mask(
    length: int, mask_prob: float, span: int, rng: np.random.Generator, min_spans: int = 0
) -> NDArray[np.bool_]:
    """About `mask_prob * length / span` spans, which may overlap. No span is over half the input."""
    mask = np.zeros(length, dtype=np.bool_)
    span = min(span, length // 2)
    if mask_prob > 0 and span > 0:
        num_starts = length - span + 1
        count = min(max(min_spans, int(mask_prob * length / span + rng.random())), num_starts)
        mask[rng.choice(num_starts, count, replace=False)[:, None] + np.arange(span)] = True
    return mask
