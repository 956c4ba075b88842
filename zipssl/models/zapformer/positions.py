"""The encoding of relative positions: waves that fade with distance, the high ones soonest."""

import math

import numpy as np
import torch
from torch import Tensor

from zipssl.devices import upload

_LOW_SHARE = 0.001  # Frequencies are evenly spaced below about this share of the highest, and geometrically above it.


def encode_positions(num_frames: int, size: int, device: torch.device) -> Tensor:
    """(2T, size) in fp32, for the offsets 1 - T .. T: the real parts, then the imaginary ones."""
    frequencies = np.pi * (np.geomspace(_LOW_SHARE, 1 + _LOW_SHARE, size // 2) - _LOW_SHARE)
    gaps = np.diff(frequencies)
    bands = np.stack([frequencies, np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]]])
    centre, below, above = upload(torch.from_numpy(bands), device).repeat(1, 2)
    # A cosine is taken as a shifted sine, since ONNX Runtime has only the sine in float64, which the differences need.
    phase = upload(torch.from_numpy(np.repeat([math.pi / 2, 0], size // 2)), device)
    offsets = torch.arange(1 - num_frames, num_frames + 1, device=device).double()[:, None]

    def wave(frequency: Tensor) -> Tensor:
        return torch.sin(frequency * offsets + phase)

    bend = (wave(centre) - wave(centre - above)) / above + (wave(centre) - wave(centre + below)) / below
    faded = 2 * bend / ((offsets * offsets + (offsets == 0)) * (below + above))
    return torch.where(offsets == 0, torch.sin(phase).float(), faded.float())
