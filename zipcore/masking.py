"""Random spans over one utterance's frames or channels."""

import numpy as np
from numpy.typing import NDArray


def span_mask(length: int, mask_prob: float, span: int, rng: np.random.Generator, min_spans: int = 0) -> NDArray[np.bool_]:
    """About `mask_prob * length / span` spans, which may overlap. No span is over half the input."""
    mask = np.zeros(length, dtype=np.bool_)
    span = min(span, length // 2)
    if mask_prob > 0 and span > 0:
        num_starts = length - span + 1
        count = min(max(min_spans, int(mask_prob * length / span + rng.random())), num_starts)
        mask[rng.choice(num_starts, count, replace=False)[:, None] + np.arange(span)] = True
    return mask


def masked_share(mask_prob: float, span: int) -> float:
    """The share of a long input that `span_mask` covers; less than `mask_prob`, because spans overlap."""
    return 1 - (1 - min(1.0, mask_prob / span)) ** span
