"""Output layers at the sizes that a GPU's fast matrix products need: every side a multiple of 8."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.shapes import TENSOR_CORE_STEP

CPU_STEP, GPU_STEP = 1, TENSOR_CORE_STEP
_NEVER_LOGIT = -1e4  # its probability is exactly 0, and fp16 holds it


def count_spare(size: int, like: Tensor) -> int:
    """What to add to a side of a product on that tensor's device."""
    return -size % (CPU_STEP if like.is_cpu else GPU_STEP)


def aligned_weights(linear: nn.Linear) -> tuple[Tensor, Tensor]:
    """With spare classes that a softmax gives nothing, so that the logits need no copy to be rid of them."""
    spare = count_spare(linear.out_features, linear.weight)
    if not spare:
        return linear.weight, linear.bias
    return functional.pad(linear.weight, (0, 0, 0, spare)), functional.pad(linear.bias, (0, spare), value=_NEVER_LOGIT)


def aligned_logits(linear: nn.Linear, x: Tensor) -> Tensor:
    """`linear(x)`, followed by the spare classes. The module's hooks still fire."""
    weight, bias = aligned_weights(linear)
    if weight is linear.weight:
        return linear(x)
    return torch.func.functional_call(linear, {"weight": weight, "bias": bias}, x)
