"""One Zipformer2 layer in ordinary torch: the reference for the fast paths, and what export and the compiler see.

Tensors are (B, T, D): utterances, frames at the stack's rate, channels. H is the number of heads.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.blocks import NORM_FLOOR, SWOOSH_L, SWOOSH_R, join_heads, scaled_linear, split_heads
from zipssl.models.position_scores import PositionScores, scores_by_key
from zipssl.models.zipformer.causal import Cache, ChunkCausalConv
from zipssl.models.zipformer.chunks import ChunkInfo
from zipssl.models.zipformer.compiled_ops import DepthwiseConv, SharedAttention
from zipssl.models.zipformer.config import ZipformerConfig
from zipssl.models.zipformer.draws import LayerDraws, ModuleDraws


class FrameInfo(NamedTuple):
    """What the layers of a stack share about its frames."""

    valid: Tensor  # bool (B, T, 1): false for padding.
    key_bias: Tensor  # (B, 1, 1, T): hides the padding, when added to the attention scores.
    mean_weights: Tensor  # (B, T, 1): each frame's weight in the mean of its utterance.
    positions: Tensor  # (2T - 1, P): the encoding of offsets 1 - T .. T - 1.
    # A flag, since older versions of torch cannot tell compiling from exporting.
    is_compiled: bool = False
    chunks: ChunkInfo | None = None  # only in a causal encoder

    def score_bias(self) -> Tensor:
        """(B, 1, 1 or T, T): hides every key that a query must not see."""
        return self.key_bias if self.chunks is None else self.chunks.key_bias

    def uniform_weights(self) -> Tensor:
        """(B, 1 or T, T): attention that is spread evenly over the other keys."""
        return self.mean_weights.mT if self.chunks is None else self.chunks.mean_weights


class LayerCaches(NamedTuple):
    """What a layer's modules keep between the steps of a stream. A pass over whole utterances has none."""

    key: Cache | None = None
    nonlin_attn: Cache | None = None
    val1: Cache | None = None
    val2: Cache | None = None
    conv1: Cache | None = None
    conv2: Cache | None = None


def _with_past(x: Tensor, cache: Cache | None) -> Tensor:
    return x if cache is None else cache.prepend_to(x)


def encode_positions(num_frames: int, size: int, device: torch.device) -> Tensor:
    """icefall's CompactRelPositionalEncoding: offsets are compressed, so distant ones differ less than near ones."""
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

    def forward(self, x: Tensor, frame_info: FrameInfo, draws: ModuleDraws, cache: Cache | None = None) -> Tensor:
        """Return (B, H, T, T), queries by keys."""
        queries, keys, position_queries = self.in_proj(x).split(self.split_dims, dim=-1)
        keys = _with_past(draws.attach_rules("keys", keys), cache)
        queries, keys = split_heads(queries, self.num_heads), split_heads(keys, self.num_heads)
        if frame_info.is_compiled:  # Joined, both are transposed by one kernel.
            queries, keys = torch.cat([queries, keys], dim=3).chunk(2, dim=3)
        scores = queries @ keys.transpose(2, 3)
        if draws.ignore_positions is not True:
            position_queries = split_heads(position_queries, self.num_heads)
            scores = scores + self._position_scores(position_queries, frame_info.positions, draws.ignore_positions)
        return (draws.attach_rules("scores", scores) + frame_info.score_bias()).softmax(dim=-1, dtype=scores.dtype)

    def _position_scores(self, queries: Tensor, positions: Tensor, is_ignored: bool | Tensor) -> Tensor:
        """(B, H, T, T): each of the queries (B, H, T, size) against the encoding of each key's offset from it."""
        if isinstance(is_ignored, Tensor):  # only in compiled code
            keys = (self.linear_pos.weight @ positions.T).unflatten(0, (self.num_heads, -1)).transpose(0, 1)
            return PositionScores.apply(queries, keys, is_ignored)
        by_offset = queries @ self.linear_pos(positions).unflatten(1, (self.num_heads, -1)).permute(1, 2, 0)
        return scores_by_key(by_offset, positions.shape[0] + 1 - queries.shape[2])  # with any cached keys


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(dim, hidden_dim)
        self.out_proj = scaled_linear(hidden_dim, dim, 0.1)

    def forward(self, x: Tensor, draws: ModuleDraws) -> Tensor:
        hidden = SWOOSH_L(draws.attach_rules("hidden", self.in_proj(x)))
        if draws.hidden_scale is not None:
            hidden = hidden * draws.hidden_scale
        return draws.drop(draws.attach_rules("output", self.out_proj(hidden)))


class NonlinAttention(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.hidden_dim = 3 * dim // 4
        self.in_proj = nn.Linear(dim, 3 * self.hidden_dim)
        self.out_proj = scaled_linear(self.hidden_dim, dim, 0.05)

    def forward(
        self,
        x: Tensor,
        attention: SharedAttention,
        frame_info: FrameInfo,
        draws: ModuleDraws,
        cache: Cache | None = None,
    ) -> Tensor:
        gate, values, output_gate = self.in_proj(x).split(self.hidden_dim, dim=-1)
        values = _with_past(draws.attach_rules("values", values) * draws.attach_rules("gate", gate).tanh(), cache)
        if isinstance(draws.uniform_attention, Tensor):
            weights = torch.where(draws.uniform_attention, frame_info.uniform_weights(), attention.weights[:, 0])
        else:
            weights = frame_info.uniform_weights() if draws.uniform_attention else attention.weights[:, 0]
        return draws.drop(draws.attach_rules("output", self.out_proj((weights @ values) * output_gate)))


class SelfAttention(nn.Module):
    def __init__(self, dim: int, num_heads: int, value_head_dim: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.in_proj = nn.Linear(dim, num_heads * value_head_dim)
        self.out_proj = scaled_linear(num_heads * value_head_dim, dim, 0.05)

    def forward(self, x: Tensor, attention: SharedAttention, draws: ModuleDraws, cache: Cache | None = None) -> Tensor:
        mixed = join_heads(attention.mix(split_heads(_with_past(self.in_proj(x), cache), self.num_heads)))
        return draws.drop(draws.attach_rules("output", self.out_proj(mixed)))


class Convolution(nn.Module):
    def __init__(self, dim: int, kernel_size: int, causal: bool = False) -> None:
        super().__init__()
        self.in_proj = nn.Linear(dim, 2 * dim)
        self.depthwise_conv = (
            ChunkCausalConv(dim, kernel_size)
            if causal
            else nn.Conv1d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim)
        )
        self.out_proj = scaled_linear(dim, dim, 0.05)

    def forward(self, x: Tensor, frame_info: FrameInfo, draws: ModuleDraws, cache: Cache | None = None) -> Tensor:
        values, gate = self.in_proj(x).chunk(2, dim=-1)
        gated = values * draws.attach_rules("gate", gate).sigmoid() * frame_info.valid
        conv = self.depthwise_conv
        if isinstance(conv, ChunkCausalConv):
            hidden = conv(gated, frame_info.chunks, cache)
        elif frame_info.is_compiled:
            hidden = DepthwiseConv.apply(gated.transpose(1, 2).contiguous(), conv.weight, conv.bias, None).transpose(
                1, 2
            )
        else:
            hidden = conv(gated.transpose(1, 2)).transpose(1, 2)
        return draws.drop(self.out_proj(SWOOSH_R(draws.attach_rules("hidden", hidden))))


class BiasNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(torch.randn(dim).mul_(1e-4))  # on the meta device, `*` would import torch._dynamo

    def forward(self, x: Tensor, draws: ModuleDraws) -> Tensor:
        x = draws.attach_rules("input", x)
        power = (x - self.bias).square().mean(dim=-1, keepdim=True).clamp(min=NORM_FLOOR)
        return (x * (draws.attach_rules("scale", self.log_scale).exp() * power.rsqrt())).to(x.dtype)


class Bypass(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.bypass_scale = nn.Parameter(torch.full((dim,), 0.5))

    def forward(self, direct: Tensor, processed: Tensor, draws: ModuleDraws) -> Tensor:
        scale = draws.attach_rules("scale", self.bypass_scale).to(direct.dtype)
        return draws.attach_rules("output", torch.addcmul(direct, draws.drop(processed - direct), scale))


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
        self.conv_module1 = Convolution(dim, config.cnn_module_kernel[stack], config.causal)
        self.feed_forward2 = FeedForward(dim, self.hidden_dims[1])
        self.bypass_mid = Bypass(dim)
        self.self_attn2 = SelfAttention(dim, num_heads, config.value_head_dim)
        self.conv_module2 = Convolution(dim, config.cnn_module_kernel[stack], config.causal)
        self.feed_forward3 = FeedForward(dim, self.hidden_dims[2])
        self.norm = BiasNorm(dim)
        self.bypass = Bypass(dim)

    def forward(
        self, inputs: Tensor, frame_info: FrameInfo, draws: LayerDraws, caches: LayerCaches | None = None
    ) -> Tensor:
        key, nonlin_attn, val1, val2, conv1, conv2 = LayerCaches() if caches is None else caches
        weights = self.self_attn_weights(inputs, frame_info, draws["self_attn_weights"], key)
        attention = SharedAttention.of(weights, self.value_dim, frame_info.is_compiled)
        x = inputs + self.feed_forward1(inputs, draws["feed_forward1"])
        x = x + self.nonlin_attention(x, attention, frame_info, draws["nonlin_attention"], nonlin_attn)
        x = x + self.self_attn1(x, attention, draws["self_attn1"], val1)
        x = x + self.conv_module1(x, frame_info, draws["conv_module1"], conv1)
        x = x + self.feed_forward2(x, draws["feed_forward2"])
        x = self.bypass_mid(inputs, x, draws["bypass_mid"])
        x = x + self.self_attn2(x, attention, draws["self_attn2"], val2)
        x = x + self.conv_module2(x, frame_info, draws["conv_module2"], conv2)
        x = x + self.feed_forward3(x, draws["feed_forward3"])
        return self.bypass(inputs, self.norm(x, draws["norm"]), draws["bypass"])
