"""From 16 kHz waveforms to the padded batches that an encoder takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zipcore.devices import upload
from zipcore.features import fbank
from zipcore.filterbank import batch_fbank
from zipcore.rates import FBANK_HOP_SAMPLES
from zipcore.zipformer.config import EncoderConfig

# No word is shorter than 45 ms, so whatever a model makes of less is noise. Exported graphs know only the frames.
MIN_SPEECH_FBANK_FRAMES = 5
MIN_SPEECH_SAMPLES = MIN_SPEECH_FBANK_FRAMES * FBANK_HOP_SAMPLES - FBANK_HOP_SAMPLES // 2


def encoder_inputs(
    waveforms: Sequence[np.ndarray], config: EncoderConfig, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor]:
    """The inputs on the device, and their lengths on the host. Nothing waits for the device."""
    device, is_fbank = torch.device(device), config.frontend == "fbank"
    # Stored labels and the checks of an export rest on numpy's rounding.
    in_numpy = is_fbank and device.type == "cpu"
    rows = [torch.tensor(fbank(samples) if in_numpy else samples) for samples in waveforms]
    inputs, lengths = upload(pad_sequence(rows, batch_first=True), device), torch.tensor([len(row) for row in rows])
    return batch_fbank(inputs, lengths) if is_fbank and not in_numpy else (inputs, lengths)


def count_output_frames(config: EncoderConfig, input_lengths: Tensor) -> Tensor:
    """The lengths that the encoder returns, from those of its inputs, wherever they are."""
    return config.num_output_frames(input_lengths * (FBANK_HOP_SAMPLES if config.frontend == "fbank" else 1))
