"""One Zapformer layer. This one definition serves training, the compiler and export.

Tensors are (B, T, D): utterances, folded frames, channels. H is the number of heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.blocks import SWOOSH_R, SWOOSH_SLOPE, join_heads, split_heads
from zipssl.models.depthwise import Depthwise
from zipssl.models.position_scores import PositionScores, scores_by_key
from zipssl.models.zapformer import penalties
from zipssl.models.zapformer.config import ZapformerConfig

_PADDED_KEY_SCORE = -30000.0  # Finite, in fp16 too.
_POWER_FLOOR, _OUTPUT_BOUND, _BRANCH_SHARE = 1e-10, 5.0, 0.25


class FrameInfo(NamedTuple):
    """What the layers of a stack share about its frames."""

    valid: Tensor  # (B, T, 1), in the frames' precision: 0 for padding, else 1.
    counts: Tensor  # (B, 1, 1), in fp32: of the valid frames, and at least 1.
    positions: Tensor  # (2T, P): the encoding of offsets 1 - T .. T.
    penalty_weights: Tensor | None  # (B, T, 1), in fp32, and 0 for padding. None adds no penalties.
    is_fast: bool = False  # allows operators that cannot be exported
    is_compiled: bool = False

    def add_penalty(self, x: Tensor, penalty: Tensor) -> Tensor:
        assert self.penalty_weights is not None
        return penalties.penalised(x, penalty * self.penalty_weights)


def activation(x: Tensor) -> Tensor:
    """SwooshR(4x) / 4"""
    return torch.add(functional.softplus(x - SWOOSH_R.shift / 4, beta=4), x, alpha=-SWOOSH_SLOPE) - SWOOSH_R.offset / 4


class RmsNorm(nn.Module):
    def __init__(self, scale: float = 0.2) -> None:
        super().__init__()
        self.scale, self.eps = nn.Parameter(torch.tensor(scale)), nn.Parameter(torch.tensor(0.1))

    def forward(self, x: Tensor) -> Tensor:
        power = x.float().square().mean(dim=2, keepdim=True) + self.eps.square()
        return (x * (self.scale * power.clamp(min=_POWER_FLOOR).rsqrt())).to(x.dtype)


class SequenceNorm(nn.Module):
    """One factor for the whole utterance."""

    def __init__(self) -> None:
        super().__init__()
        self.scale, self.offset = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(1e-4))

    def forward(self, x: Tensor, frame_info: FrameInfo) -> Tensor:
        powers = x.float().square().mean(dim=2, keepdim=True) * frame_info.valid
        power = powers.sum(dim=1, keepdim=True) / frame_info.counts
        return (x * (self.scale * power.clamp(min=_POWER_FLOOR).rsqrt() + self.offset)).to(x.dtype)


class WeightedMean(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.empty(dim))

    def forward(self, x: Tensor, frame_info: FrameInfo) -> Tensor:
        """`x` must be zero in padding."""
        return (x.sum(dim=1, keepdim=True, dtype=torch.float32) / frame_info.counts * self.weights).to(x.dtype)


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(dim, hidden_dim), nn.Linear(hidden_dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.out_proj(activation(self.in_proj(x)))


class RelativePositions(nn.Module):
    def __init__(self, num_heads: int, head_dim: int, pos_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_heads, head_dim, pos_dim))

    def forward(self, queries: Tensor, frame_info: FrameInfo) -> Tensor:
        """(B, H, T, size) -> (B, H, T, T)"""
        keys = self.weight.flatten(0, 1).to(queries.dtype) @ frame_info.positions.T
        keys = keys.unflatten(0, self.weight.shape[:2])
        if frame_info.is_compiled:
            return PositionScores.apply(queries, keys.transpose(0, 1), None)
        return scores_by_key(queries @ keys, queries.shape[2])


class SelfAttention(nn.Module):
    def __init__(self, dim: int, num_heads: int, config: ZapformerConfig) -> None:
        super().__init__()
        self.num_heads, self.value_dim = num_heads, num_heads * config.value_head_dim
        self.split_dims = [num_heads * config.query_head_dim] * 2 + [num_heads * config.pos_head_dim]
        self.in_norm = RmsNorm()
        self.qkp_in_proj = nn.Linear(dim, sum(self.split_dims))
        self.rel_pos = RelativePositions(num_heads, config.pos_head_dim, config.pos_dim)
        self.vg_in_proj = nn.Linear(dim, 3 * self.value_dim)
        self.weighted_mean = WeightedMean(self.value_dim)
        self.out_proj = nn.Linear(self.value_dim, dim)

    def forward(self, inputs: Tensor, x: Tensor, frame_info: FrameInfo) -> Tensor:
        """The weights come from the layer's `inputs`, and the values from `x`."""
        parts = self.qkp_in_proj(self.in_norm(inputs)).split(self.split_dims, dim=2)
        queries, keys, position_queries = (split_heads(part, self.num_heads) for part in parts)
        scores = (queries * queries.shape[3] ** -0.5) @ keys.mT + self.rel_pos(position_queries, frame_info)
        key_bias = (1 - frame_info.valid.mT[:, None]) * _PADDED_KEY_SCORE
        weights = (scores + key_bias).softmax(dim=3, dtype=scores.dtype)

        values, gates = self.vg_in_proj(x).split([self.value_dim, 2 * self.value_dim], dim=2)
        value_gate, output_gate = gates.sigmoid().chunk(2, dim=2)
        values = values * value_gate * frame_info.valid
        mixed = join_heads(weights @ split_heads(values, self.num_heads)) + self.weighted_mean(values, frame_info)
        output = self.out_proj(mixed * output_gate)
        if frame_info.penalty_weights is None:
            return output
        return frame_info.add_penalty(output, penalties.gate_penalty(gates) + penalties.score_penalty(scores, weights))


class Convolution(nn.Module):
    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(dim, 2 * dim)
        self.depthwise_conv = Depthwise(dim, kernel_size)
        self.weighted_mean = WeightedMean(dim)
        self.out_proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor, frame_info: FrameInfo) -> Tensor:
        values, gate = self.in_proj(3 * x).chunk(2, dim=2)
        values = values * frame_info.valid
        mixed = self.depthwise_conv(values, frame_info.is_fast) + self.weighted_mean(values, frame_info)
        return self.out_proj(activation(mixed * gate.sigmoid()))


class Layer(nn.Module):
    def __init__(self, config: ZapformerConfig, stack: int) -> None:
        super().__init__()
        dim = config.encoder_dim[stack]
        self.feed_forward1 = FeedForward(dim, config.feedforward_dim[stack])
        self.self_attn = SelfAttention(dim, config.num_heads[stack], config)
        self.conv_module = Convolution(dim, config.cnn_module_kernel[stack])
        self.feed_forward2 = FeedForward(dim, config.feedforward_dim[stack])
        self.norm = SequenceNorm()

    def forward(self, inputs: Tensor, frame_info: FrameInfo) -> Tensor:
        x = inputs + self.feed_forward1(inputs)
        x = x + self.self_attn(inputs, x, frame_info)
        x = x + self.conv_module(x, frame_info)
        offset = _BRANCH_SHARE * (x + self.feed_forward2(x) - inputs)
        output = self.norm(inputs + offset, frame_info).clamp(-_OUTPUT_BOUND, _OUTPUT_BOUND)
        if frame_info.penalty_weights is None:
            return output
        correlation = penalties.correlation_penalty(inputs, frame_info.valid)
        return frame_info.add_penalty(output, penalties.offset_penalty(offset) + correlation)
