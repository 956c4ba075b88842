"""Small pieces that encoders, front ends and heads share."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

SWOOSH_SLOPE = 0.08
NORM_FLOOR = 1e-20


@dataclass(frozen=True)
class Swoosh:
    shift: float
    offset: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.softplus(x - self.shift) - SWOOSH_SLOPE * x - self.offset


SWOOSH_L = Swoosh(shift=4.0, offset=0.035)
SWOOSH_R = Swoosh(shift=1.0, offset=0.313261687)


def scaled_linear(in_dim: int, out_dim: int, scale: float, bias: bool = True) -> nn.Linear:
    """icefall's ScaledLinear. ScaledAdam's steps are proportional to a tensor's size, so it also learns more slowly."""
    linear = nn.Linear(in_dim, out_dim, bias=bias)
    with torch.no_grad():
        linear.weight *= scale
        if bias:
            linear.bias.uniform_(-0.1 * scale, 0.1 * scale)
    return linear


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """(..., T, H * size) -> (..., H, T, size)"""
    return x.unflatten(-1, (num_heads, -1)).transpose(-3, -2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(-3, -2).flatten(-2)
