"""From 16 kHz waveforms to the padded batches that an encoder takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zipcore.features import fbank
from zipcore.rates import FBANK_HOP_SAMPLES
from zipcore.zipformer.config import EncoderConfig

# No word is shorter than 45 ms, so whatever a model makes of less is noise. Exported graphs know only the frames.
MIN_SPEECH_FBANK_FRAMES = 5
MIN_SPEECH_SAMPLES = MIN_SPEECH_FBANK_FRAMES * FBANK_HOP_SAMPLES - FBANK_HOP_SAMPLES // 2


def encoder_inputs(waveforms: Sequence[np.ndarray], config: EncoderConfig) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(fbank(samples) if config.frontend == "fbank" else samples) for samples in waveforms]
    return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])
