"""The convolution of a causal layer, and the exact conversion of a non-causal one to it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.zipformer.chunks import ChunkInfo, convolve_in_chunks, edge_gains
from zipssl.models.zipformer.compiled_ops import DepthwiseConv


class Cache:
    """The last frames (B, count, size) that one module saw in a stream."""

    def __init__(self, frames: Tensor) -> None:
        self.frames = frames

    def prepend_to(self, x: Tensor) -> Tensor:
        """Return the cached frames followed by `x`, and keep the newest of them for the next step."""
        joined = torch.cat([self.frames, x], dim=1)
        self.frames = joined[:, x.shape[1] :]
        return joined


class ChunkCausalConv(nn.Module):
    """icefall's ChunkCausalDepthwiseConv1d: a filter over the past, plus a two-sided one within the chunk."""

    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__()
        self.reach = kernel_size // 2
        self.causal_conv = nn.Conv1d(dim, dim, self.reach + 1, groups=dim)
        self.chunkwise_conv = nn.Conv1d(dim, dim, kernel_size, groups=dim)
        self.chunkwise_conv_scale = nn.Parameter(torch.zeros(2, dim, kernel_size))
        assert self.causal_conv.bias is not None
        nn.init.uniform_(self.causal_conv.bias, -0.1, 0.1)

    def forward(self, x: Tensor, chunks: ChunkInfo, cache: Cache | None) -> Tensor:
        """(B, T, D), zero in padding -> (B, T, D)"""
        causal, chunkwise = self.causal_conv, self.chunkwise_conv
        assert chunkwise.bias is not None
        if isinstance(chunks.size, Tensor):  # only in compiled code
            x = x.mT.contiguous()
            past = DepthwiseConv.apply(x, two_sided(causal.weight), causal.bias, None)
            local = DepthwiseConv.apply(x, chunkwise.weight, chunkwise.bias, chunks.size)
        else:
            past = causal((cache.prepend_to(x) if cache else functional.pad(x, (0, 0, self.reach, 0))).mT)
            local = convolve_in_chunks(x.mT, chunkwise.weight, chunkwise.bias, chunks.size)
        return past.mT + edge_gains(chunks.edges, self.chunkwise_conv_scale) * local.mT


def two_sided(causal_weight: Tensor) -> Tensor:
    """The same filter, centred on the present frame, for a kernel that pads both ends."""
    return functional.pad(causal_weight, (0, causal_weight.shape[2] - 1))


def split_filter(weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """The state of a `ChunkCausalConv` that equals this convolution, except for the taps beyond a chunk's end."""
    dim, _, kernel_size = weight.shape
    past_taps = kernel_size // 2 + 1
    return {
        "causal_conv.weight": weight[:, :, :past_taps].clone(),
        "causal_conv.bias": bias.clone(),
        "chunkwise_conv.weight": functional.pad(weight[:, :, past_taps:], (past_taps, 0)),
        "chunkwise_conv.bias": torch.zeros_like(bias),
        "chunkwise_conv_scale": weight.new_zeros(2, dim, kernel_size),
    }


def causal_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A Zipformer's weights with each non-causal convolution of its stacks converted."""
    converted = dict(state)
    for name in state:
        if name.startswith("stacks.") and name.endswith(".depthwise_conv.weight"):
            prefix = name.removesuffix("weight")
            parts = split_filter(converted.pop(name), converted.pop(prefix + "bias"))
            converted |= {prefix + part: tensor for part, tensor in parts.items()}
    return converted
