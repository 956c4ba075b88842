"""The GPU's fast path: `run_layer` under `torch.compile`, once for each shape of layer.

The batch size and the length vary. Frames come as (B, groups, step, D), which tells the compiler that the length is a
multiple of the step, so that its kernels can load several values at once.
"""

import torch
from torch import Tensor

from zipssl.compiling import compiled, varying
from zipssl.models.shapes import TENSOR_CORE_STEP
from zipssl.models.working_layers import WorkingLayers
from zipssl.models.zapformer.layer import FrameInfo, Layer
from zipssl.models.zapformer.stack import run_layer

STEP = TENSOR_CORE_STEP


def run_compiled(
    working: WorkingLayers[Layer], layer: Layer, x: Tensor, total: Tensor, share: Tensor, frame_info: FrameInfo
) -> tuple[Tensor, Tensor]:
    """Each stack must have two or more whole steps of frames."""
    valid, counts, positions, weights, *_ = frame_info
    weights = torch.zeros_like(valid, dtype=torch.float32) if weights is None else weights
    with torch.autocast(x.device.type, enabled=False):
        return compiled(_run_grouped)(
            working.copies[layer],
            *(varying(frames.contiguous().unflatten(1, (-1, STEP)), 0, 1) for frames in (x, total, valid, weights)),
            share.clone(),  # As a view, each layer's would have another offset, and be compiled separately.
            varying(counts, 0),
            varying(positions.unflatten(0, (-1, 2 * STEP)), 0),
        )


def _run_grouped(
    layer: Layer,
    x: Tensor,
    total: Tensor,
    valid: Tensor,
    weights: Tensor,
    share: Tensor,
    counts: Tensor,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:
    torch._check(positions.shape[0] == x.shape[1])
    x, total, valid, weights = (frames.flatten(1, 2) for frames in (x, total, valid, weights))
    return run_layer(layer, x, total, share, FrameInfo(valid, counts, positions.flatten(0, 1), weights, True, True))
