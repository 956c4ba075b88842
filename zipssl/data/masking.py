"""What training hides or distorts in one utterance: spans of frames and channels, and the filterbank's shape."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.rates import NUM_MEL_BINS

# At a jitter of 1: about the spread between speakers, and between microphones.
_WARP_BINS = 3.0
_GAIN_AND_TILT_NATS = np.array([1.5, 0.7, 0.5, 0.3])
_WIDEST_BAND_BINS = 15
_BINS = np.arange(NUM_MEL_BINS, dtype=np.float32)
_ANGLES = np.pi * _BINS / (NUM_MEL_BINS - 1)
_WARP_CURVE = np.sqrt(np.sin(_ANGLES).clip(0))
_GAIN_CURVES = np.cos(np.arange(len(_GAIN_AND_TILT_NATS))[:, None] * _ANGLES)


@dataclass(frozen=True)
class AugmentConfig:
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

    def distortion(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """How another speaker and microphone might change a filterbank, and the bands to hide. Each is (80,).

        Bin b takes the value interpolated at `bin_sources[b]`, plus `bin_gains[b]`; see `zipssl.data.augmentation`.
        """
        draws: dict[str, np.ndarray] = {}
        if self.spectral_jitter:
            warp, *shape = rng.uniform(-1, 1, 1 + len(_GAIN_AND_TILT_NATS)) * self.spectral_jitter
            draws["bin_sources"] = np.clip(_BINS + warp * _WARP_BINS * _WARP_CURVE, 0, NUM_MEL_BINS - 1)
            draws["bin_gains"] = ((shape * _GAIN_AND_TILT_NATS) @ _GAIN_CURVES).astype(np.float32)
        if self.frequency_masks:
            draws["band_mask"] = mask = np.zeros(NUM_MEL_BINS, np.bool_)
            for width in rng.integers(_WIDEST_BAND_BINS + 1, size=self.frequency_masks):
                mask[(low := rng.integers(NUM_MEL_BINS - width + 1)) : low + width] = True
        return draws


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
