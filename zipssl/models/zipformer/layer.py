"""One Zipformer2 layer, written plainly: it owns the parameters, and it is what export, hooks and the compiler see.

Tensors are (B, T, D): utterances, frames at the stack's rate, channels. H is the number of heads.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.blocks import join_heads, scaled_linear, split_heads
from zipssl.models.zipformer.config import ZipformerConfig
from zipssl.models.zipformer.draws import LayerDraws, ModuleDraws
from zipssl.models.zipformer.operations import Attention, content_scores, convolve, position_scores

SWOOSH_SLOPE = 0.08
PADDED_KEY_SCORE = -30000.0  # Finite, in fp16 too, so that an utterance with no frames gives no NaN.
NORM_FLOOR = 1e-20


class Swoosh(NamedTuple):
    shift: float
    offset: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.softplus(x - self.shift) - SWOOSH_SLOPE * x - self.offset


SWOOSH_L = Swoosh(shift=4.0, offset=0.035)
SWOOSH_R = Swoosh(shift=1.0, offset=0.313261687)


class Timeline(NamedTuple):
    """What the layers of a stack share about its frames."""

    valid: Tensor  # bool (B, T, 1): false for padding.
    key_bias: Tensor  # (B, 1, 1, T): added to the attention scores.
    shares: Tensor  # (B, T, 1): each frame's weight in the mean of its utterance.
    positions: Tensor  # (2T - 1, P): the encoding of offsets 1 - T .. T - 1.
    # Not asked of torch: older versions cannot tell compiling from exporting.
    is_compiled: bool = False


def encode_positions(num_frames: int, size: int, device: torch.device) -> Tensor:
    """The compact relative encoding: far offsets are squeezed together, so any length can be told apart roughly."""
    offsets = torch.arange(1 - num_frames, num_frames, device=device, dtype=torch.float32)
    squeezed = math.sqrt(size) * offsets.sign() * torch.log1p(offsets.abs() / math.sqrt(size))
    angles = torch.atan(2 * math.pi / size * squeezed)[:, None] * torch.arange(1, size // 2 + 1, device=device)
    waves = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
    return functional.pad(waves[:, :-1], (0, 1), value=1.0)


class AttentionWeights(nn.Module):
    def __init__(self, dim: int, num_heads: int, config: ZipformerConfig) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.split_dims = [num_heads * config.query_head_dim] * 2 + [num_heads * config.pos_head_dim]
        self.in_proj = scaled_linear(dim, sum(self.split_dims), config.query_head_dim**-0.25)
        self.linear_pos = scaled_linear(config.pos_dim, self.split_dims[2], 0.05, bias=False)

    def forward(self, x: Tensor, timeline: Timeline, draws: ModuleDraws) -> Tensor:
        """Return (B, H, T, T), queries by keys."""
        queries, keys, position_queries = self.in_proj(x).split(self.split_dims, dim=-1)
        keys = draws.mark("keys", keys)
        scores = content_scores(
            split_heads(queries, self.num_heads), split_heads(keys, self.num_heads), timeline.is_compiled
        )
        if draws.ignore_positions is not True:
            position_queries = split_heads(position_queries, self.num_heads)
            scores = scores + position_scores(
                position_queries, self.linear_pos, timeline.positions, draws.ignore_positions
            )
        return (draws.mark("scores", scores) + timeline.key_bias).softmax(dim=-1, dtype=scores.dtype)


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(dim, hidden_dim)
        self.out_proj = scaled_linear(hidden_dim, dim, 0.1)

    def forward(self, x: Tensor, draws: ModuleDraws) -> Tensor:
        hidden = SWOOSH_L(draws.mark("hidden", self.in_proj(x)))
        if draws.hidden_scale is not None:
            hidden = hidden * draws.hidden_scale
        return draws.drop(draws.mark("output", self.out_proj(hidden)))


class NonlinAttention(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.hidden_dim = 3 * dim // 4
        self.in_proj = nn.Linear(dim, 3 * self.hidden_dim)
        self.out_proj = scaled_linear(self.hidden_dim, dim, 0.05)

    def forward(self, x: Tensor, attention: Attention, timeline: Timeline, draws: ModuleDraws) -> Tensor:
        gate, values, output_gate = self.in_proj(x).split(self.hidden_dim, dim=-1)
        values = draws.mark("values", values) * draws.mark("gate", gate).tanh()
        if isinstance(draws.uniform_attention, Tensor):
            weights = torch.where(draws.uniform_attention, timeline.shares.mT, attention.weights[:, 0])
        else:
            weights = timeline.shares.mT if draws.uniform_attention else attention.weights[:, 0]
        return draws.drop(draws.mark("output", self.out_proj((weights @ values) * output_gate)))


class SelfAttention(nn.Module):
    def __init__(self, dim: int, num_heads: int, value_head_dim: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.in_proj = nn.Linear(dim, num_heads * value_head_dim)
        self.out_proj = scaled_linear(num_heads * value_head_dim, dim, 0.05)

    def forward(self, x: Tensor, attention: Attention, draws: ModuleDraws) -> Tensor:
        mixed = join_heads(attention.mix(split_heads(self.in_proj(x), self.num_heads)))
        return draws.drop(draws.mark("output", self.out_proj(mixed)))


class Convolution(nn.Module):
    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(dim, 2 * dim)
        self.depthwise_conv = nn.Conv1d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim)
        self.out_proj = scaled_linear(dim, dim, 0.05)

    def forward(self, x: Tensor, timeline: Timeline, draws: ModuleDraws) -> Tensor:
        values, gate = self.in_proj(x).chunk(2, dim=-1)
        gated = values * draws.mark("gate", gate).sigmoid() * timeline.valid
        hidden = convolve(self.depthwise_conv, gated, timeline.is_compiled)
        return draws.drop(self.out_proj(SWOOSH_R(draws.mark("hidden", hidden))))


class BiasNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(torch.randn(dim).mul_(1e-4))  # on the meta device, `*` would import torch._dynamo

    def forward(self, x: Tensor, draws: ModuleDraws) -> Tensor:
        x = draws.mark("input", x)
        power = (x - self.bias).square().mean(dim=-1, keepdim=True).clamp(min=NORM_FLOOR)
        return (x * (draws.mark("scale", self.log_scale).exp() * power.rsqrt())).to(x.dtype)


class Bypass(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.bypass_scale = nn.Parameter(torch.full((dim,), 0.5))

    def forward(self, direct: Tensor, processed: Tensor, draws: ModuleDraws) -> Tensor:
        scale = draws.mark("scale", self.bypass_scale).to(direct.dtype)
        return draws.mark("output", torch.addcmul(direct, draws.drop(processed - direct), scale))


class Layer(nn.Module):
    def __init__(self, config: ZipformerConfig, stack: int) -> None:
        super().__init__()
        dim, num_heads = config.encoder_dim[stack], config.num_heads[stack]
        self.hidden_dims = [quarters * config.feedforward_dim[stack] // 4 for quarters in (3, 4, 5)]
        self.value_dim = config.value_head_dim
        self.self_attn_weights = AttentionWeights(dim, num_heads, config)
        self.feed_forward1 = FeedForward(dim, self.hidden_dims[0])
        self.nonlin_attention = NonlinAttention(dim)
        self.self_attn1 = SelfAttention(dim, num_heads, config.value_head_dim)
        self.conv_module1 = Convolution(dim, config.cnn_module_kernel[stack])
        self.feed_forward2 = FeedForward(dim, self.hidden_dims[1])
        self.bypass_mid = Bypass(dim)
        self.self_attn2 = SelfAttention(dim, num_heads, config.value_head_dim)
        self.conv_module2 = Convolution(dim, config.cnn_module_kernel[stack])
        self.feed_forward3 = FeedForward(dim, self.hidden_dims[2])
        self.norm = BiasNorm(dim)
        self.bypass = Bypass(dim)

    def forward(self, inputs: Tensor, timeline: Timeline, draws: LayerDraws) -> Tensor:
        attention = Attention.of(
            self.self_attn_weights(inputs, timeline, draws["self_attn_weights"]), self.value_dim, timeline.is_compiled
        )
        x = inputs + self.feed_forward1(inputs, draws["feed_forward1"])
        x = x + self.nonlin_attention(x, attention, timeline, draws["nonlin_attention"])
        x = x + self.self_attn1(x, attention, draws["self_attn1"])
        x = x + self.conv_module1(x, timeline, draws["conv_module1"])
        x = x + self.feed_forward2(x, draws["feed_forward2"])
        x = self.bypass_mid(inputs, x, draws["bypass_mid"])
        x = x + self.self_attn2(x, attention, draws["self_attn2"])
        x = x + self.conv_module2(x, timeline, draws["conv_module2"])
        x = x + self.feed_forward3(x, draws["feed_forward3"])
        return self.bypass(inputs, self.norm(x, draws["norm"]), draws["bypass"])
