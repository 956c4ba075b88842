"""The fast layer's elementwise steps."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.models.zipformer.layer import NORM_FLOOR, SWOOSH_SLOPE


def swoosh(flipped: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Return `scale * Swoosh(x)` and `sigmoid(flipped)`, given `flipped = shift - x`, which is overwritten.

    The value and the derivative follow from that one sigmoid: softplus(x - shift) = -log(sigmoid(flipped)).
    `offset` is the constant part: `-scale * (slope * shift + the Swoosh's offset)`.
    """
    sigmoid = flipped.sigmoid()
    # A logarithm costs a third of a log-sigmoid. It serves unless the sigmoid has underflowed.
    if float(flipped.min()) > math.log(torch.finfo(flipped.dtype).tiny):
        curve = sigmoid.log()
    else:
        curve = functional.logsigmoid(flipped)
    torch.addcmul(offset, curve.sub_(flipped, alpha=SWOOSH_SLOPE), scale, value=-1, out=flipped)
    return flipped, sigmoid


def swoosh_backward(grad: Tensor, sigmoid: Tensor, scale: Tensor) -> Tensor:
    """Turn `grad`, in place, into the gradient of x."""
    return grad.mul_(torch.addcmul((1 - SWOOSH_SLOPE) * scale, sigmoid, scale, value=-1))


def glu(values: Tensor, gate: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gated values, zero in padding, and the factor that they were multiplied by."""
    opening = gate.sigmoid().mul_(valid)
    return values * opening, opening


def glu_backward(grad: Tensor, gated: Tensor, opening: Tensor) -> tuple[Tensor, Tensor]:
    gate_grad = grad * gated
    return grad * opening, gate_grad.addcmul_(gate_grad, opening, value=-1)


def bypass(direct: Tensor, processed: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    change = processed - direct
    return torch.addcmul(direct, change, scale), change


def bypass_backward(grad: Tensor, change: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the processed input and, summed over each utterance's frames, of the scale."""
    return grad * scale, (grad * change).sum(dim=1, keepdim=True)


def norm(x: Tensor, bias: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return BiasNorm's output and the (B, T, 1) mean square that it divided by the root of."""
    length = torch.linalg.vector_norm(x - bias.to(x.dtype), dim=2, keepdim=True).to(bias.dtype)
    power = (length.square() / x.shape[2]).clamp(min=NORM_FLOOR)
    return x * (log_scale.exp() * power.rsqrt()).to(x.dtype), power


def norm_backward(
    grad: Tensor, x: Tensor, bias: Tensor, log_scale: Tensor, power: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the bias and the log scale."""
    direct = grad * (log_scale.exp() * power.rsqrt()).to(x.dtype)
    log_scale_grads = (direct * x).sum(dim=2, keepdim=True).to(bias.dtype)
    bias_grads = (x - bias.to(x.dtype)).mul_((log_scale_grads / (power * x.shape[2])).to(x.dtype))
    return direct.sub_(bias_grads), bias_grads.sum(dim=(0, 1)), log_scale_grads.sum()
