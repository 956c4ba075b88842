"""Small pieces that encoders and heads share."""

import torch
from torch import Tensor, nn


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
