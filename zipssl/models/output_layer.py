"""Output layers padded to a multiple of 8 classes, which a GPU's tensor cores need."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.shapes import TENSOR_CORE_STEP

CPU_STEP, GPU_STEP = 1, TENSOR_CORE_STEP
_PADDING_LOGIT = -1e4  # its probability is exactly 0, and fp16 holds it


def count_spare(size: int, like: Tensor) -> int:
    """The padding that a matrix dimension of this size needs on the device of `like`."""
    return -size % (CPU_STEP if like.is_cpu else GPU_STEP)


def aligned_weights(linear: nn.Linear) -> tuple[Tensor, Tensor]:
    """Padded with classes of probability zero, which can stay in the logits: removing them would take a copy."""
    spare = count_spare(linear.out_features, linear.weight)
    if not spare:
        return linear.weight, linear.bias
    bias = functional.pad(linear.bias, (0, spare), value=_PADDING_LOGIT)
    return functional.pad(linear.weight, (0, 0, 0, spare)), bias


def aligned_logits(linear: nn.Linear, x: Tensor) -> Tensor:
    """`linear(x)`, followed by the padding classes. The module's hooks still fire."""
    weight, bias = aligned_weights(linear)
    if weight is linear.weight:
        return linear(x)
    return torch.func.functional_call(linear, {"weight": weight, "bias": bias}, x)
