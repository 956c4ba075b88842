"""Grouping waveforms for inference, in the order in which they come."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from zipssl.audio.rates import SAMPLE_RATE

Key = TypeVar("Key")


def batches(items: Iterable[tuple[Key, np.ndarray]], max_duration_s: float) -> Iterator[list[tuple[Key, np.ndarray]]]:
    """Consecutive items in groups of at most that many padded seconds. A longer item goes alone."""
    batch: list[tuple[Key, np.ndarray]] = []
    longest = 0
    for item in items:
        longest = max(longest, len(item[1]))
        if batch and longest * (len(batch) + 1) > max_duration_s * SAMPLE_RATE:
            yield batch
            batch, longest = [], len(item[1])
        batch.append(item)
    if batch:
        yield batch
