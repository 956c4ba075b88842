"""From 16 kHz waveforms to the padded batches that an encoder takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zipssl.audio.fbank import fbank
from zipssl.audio.fbank_torch import batch_fbank
from zipssl.audio.input_spec import InputSpec
from zipssl.audio.rates import FBANK_HOP_SAMPLES
from zipssl.devices import upload

# No word is shorter than 45 ms, so whatever a model makes of less is noise. Exported graphs test the frames.
MIN_SPEECH_FBANK_FRAMES = 5
MIN_SPEECH_SAMPLES = MIN_SPEECH_FBANK_FRAMES * FBANK_HOP_SAMPLES - FBANK_HOP_SAMPLES // 2


def encoder_inputs(
    waveforms: Sequence[np.ndarray], spec: InputSpec, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor]:
    """The inputs on the device, and their lengths on the host. Nothing waits for the device."""
    device, is_fbank = torch.device(device), spec.takes_fbank
    # On a CPU use numpy's filterbank: stored labels and the export's checks depend on its rounding.
    in_numpy = is_fbank and device.type == "cpu"
    rows = [torch.tensor(fbank(samples) if in_numpy else samples) for samples in waveforms]
    inputs, lengths = upload(pad_sequence(rows, batch_first=True), device), torch.tensor([len(row) for row in rows])
    return batch_fbank(inputs, lengths) if is_fbank and not in_numpy else (inputs, lengths)
