"""The filterbank of `zipssl.audio.fbank` in torch: batched, differentiable, and on any device.

All the steps from a window to its spectrum are linear, so they are one matrix product. That is as exact as an FFT,
moves half the memory, and needs no plan for each new length.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zipssl.audio.fbank import EDGE_SAMPLES, POWER_FLOOR, mel_filters, spectra
from zipssl.audio.input_spec import InputSpec
from zipssl.audio.rates import FBANK_HOP_SAMPLES, FBANK_WINDOW_SAMPLES, NUM_MEL_BINS
from zipssl.devices import upload, without_tf32

# Windows this many hops apart do not overlap, so a matrix product can read them in place, without a copy.
_PHASES = -(-FBANK_WINDOW_SAMPLES // FBANK_HOP_SAMPLES)


def batch_fbank(waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """(B, samples) and their lengths -> fp32 (B, frames, 80), zero in padding, and its lengths on their device."""
    device, (batch, num_samples) = waveforms.device, waveforms.shape
    num_frames = (num_samples + FBANK_HOP_SAMPLES // 2) // FBANK_HOP_SAMPLES
    frame_lengths = (lengths + FBANK_HOP_SAMPLES // 2) // FBANK_HOP_SAMPLES
    if not batch * num_frames:
        return waveforms.new_zeros(batch, num_frames, NUM_MEL_BINS, dtype=torch.float32), frame_lengths
    ends, frame_ends = upload(torch.stack([lengths, frame_lengths]), device)[:, :, None]
    period, row_hops = 2 * ends.clamp(min=1), num_frames + _PHASES - 1
    positions = torch.arange(-EDGE_SAMPLES, row_hops * FBANK_HOP_SAMPLES - EDGE_SAMPLES, device=device) % period
    mirrored = waveforms.float().gather(1, torch.minimum(positions, period - 1 - positions))
    strip = functional.pad(mirrored.flatten(), (0, strip_samples(batch * row_hops) - mirrored.numel()))
    features = strip_fbank(strip)[: batch * row_hops].unflatten(0, (batch, row_hops))[:, :num_frames]
    is_padding = torch.arange(num_frames, device=device) >= frame_ends
    return features.masked_fill(is_padding[:, :, None], 0.0), frame_lengths


def with_context(fbank: Tensor, lengths: Tensor, spec: InputSpec) -> Tensor:
    """Repeat each row's first and last frame for a front end that uses some up, so that its frames keep their times.

    `lengths` are on the device, and grow by `spec.extra_fbank_frames`.
    """
    if not spec.extra_fbank_frames:
        return fbank
    sources = torch.arange(fbank.shape[1] + spec.extra_fbank_frames, device=fbank.device) - spec.leading_fbank_frames
    sources = torch.minimum(sources, lengths[:, None] - 1).clamp(min=0)
    return fbank.gather(1, sources[:, :, None].expand(-1, -1, fbank.shape[2]))


def strip_samples(num_frames: int) -> int:
    """The fewest samples from which `strip_fbank` gives at least so many frames."""
    return (-(-num_frames // _PHASES) * _PHASES - 1) * FBANK_HOP_SAMPLES + FBANK_WINDOW_SAMPLES


def strip_fbank(strip: Tensor) -> Tensor:
    """fp32 (`strip_samples`,) -> (frames, 80). Frame k is of the window that starts at hop k; nothing is mirrored."""
    transform, filters = _matrices(strip.device)
    windows = strip.unfold(0, FBANK_WINDOW_SAMPLES, FBANK_HOP_SAMPLES).unflatten(0, (-1, _PHASES)).transpose(0, 1)
    with exact_products(strip.device):
        energies = torch.bmm(windows, transform.expand(_PHASES, -1, -1)).square_() @ filters
    return energies.clamp_(min=POWER_FLOOR).log_().transpose(0, 1).flatten(0, 1)


@contextmanager
def exact_products(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, whose rounding errors exceed the energy in quiet bins."""
    with without_tf32(), torch.autocast(device.type, enabled=False):
        yield


@cache
@torch.inference_mode(False)  # autograd refuses tensors that were made, and cached, in inference mode
def _matrices(device: torch.device) -> tuple[Tensor, Tensor]:
    """From a window to the real and imaginary parts of the FFT bins in use, and from their squares to mel energies."""
    filters = mel_filters()
    num_bins = int(np.flatnonzero(filters.any(axis=1))[-1]) + 1
    responses = spectra(np.eye(FBANK_WINDOW_SAMPLES))[:, :num_bins]
    transform = torch.from_numpy(np.hstack([responses.real, responses.imag])).float()
    return upload(transform, device), upload(torch.from_numpy(np.tile(filters[:num_bins], (2, 1))), device)
