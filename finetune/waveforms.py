"""From 16 kHz waveforms to the padded batches that an encoder takes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zipcore.features import fbank
from zipcore.rates import FBANK_HOP_SAMPLES, SAMPLE_RATE
from zipcore.zipformer.config import EncoderConfig

Key = TypeVar("Key")

# No word is shorter than 45 ms, so whatever a model makes of less is noise. Exported graphs know only the frames.
MIN_SPEECH_FBANK_FRAMES = 5
MIN_SPEECH_SAMPLES = MIN_SPEECH_FBANK_FRAMES * FBANK_HOP_SAMPLES - FBANK_HOP_SAMPLES // 2


def encoder_inputs(waveforms: Sequence[np.ndarray], config: EncoderConfig) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(fbank(samples) if config.frontend == "fbank" else samples) for samples in waveforms]
    return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])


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
