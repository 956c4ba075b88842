"""What chunks mean for a stack: which keys a query sees, and where the convolution's chunks end.

The plain, hand-written and compiled paths and the streaming steps all take their chunks from here.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.models.chunking import UNLIMITED, Chunking

HIDDEN_KEY_SCORE = -30000.0  # Finite, in fp16 too, so that a query with no key to see gives no NaN.


class ChunkInfo(NamedTuple):
    """A chunking as data, so that one compiled graph serves every draw."""

    key_bias: Tensor  # (B, 1, T, T): hides the padding, later chunks, and chunks beyond the left context.
    mean_weights: Tensor  # (B, T, T): each key's weight in the mean of those that a query sees.
    edges: Tensor  # (B, T, 2K): see `mark_edges`.
    size: int | Tensor  # In the stack's frames, or UNLIMITED. Compiled code gets it as a tensor on the host.

    @classmethod
    def of(
        cls, chunking: Chunking, factor: int, kernel_size: int, padding_bias: Tensor, lengths: Tensor
    ) -> "ChunkInfo":
        """`padding_bias` is (B, 1, 1, T), and `lengths` are in the frames of a stack with this downsampling factor."""
        num_frames, size = padding_bias.shape[3], UNLIMITED
        key_bias = padding_bias.expand(-1, -1, num_frames, -1)
        if chunking.size != UNLIMITED:
            size = chunking.size // factor
            chunks = torch.arange(num_frames, device=lengths.device) // size
            chunks_back = chunks[:, None] - chunks
            is_hidden = chunks_back < 0
            if chunking.past_frames != UNLIMITED:
                is_hidden |= chunks_back > chunking.past_frames // chunking.size
            key_bias = key_bias.masked_fill(is_hidden, HIDDEN_KEY_SCORE)
        edges = mark_edges(lengths, num_frames, size, kernel_size).to(key_bias.dtype)
        return cls(key_bias.contiguous(), key_bias[:, 0].softmax(dim=2, dtype=key_bias.dtype), edges, size)


def mark_edges(lengths: Tensor, num_frames: int, size: int, kernel_size: int) -> Tensor:
    """bool (B, T, 2K): which of the first K frames of its chunk each frame is, and which of the last K.

    An utterance shorter than a chunk is one chunk that ends where it does. icefall's ends where the batch does.
    """
    sizes = lengths.clamp(min=1, max=None if size == UNLIMITED else size)[:, None, None]
    places = torch.arange(num_frames, device=lengths.device)[:, None] % sizes
    taps = torch.arange(kernel_size, device=lengths.device)
    return torch.cat([places == taps, places - sizes + kernel_size == taps], dim=2)


def edge_gains(edges: Tensor, scales: Tensor) -> Tensor:
    """(..., 2K) and (2, D, K) -> (..., D). As a product, unlike a look-up, its gradient adds in a fixed order."""
    return 1 + edges @ scales.mT.flatten(0, 1).to(edges.dtype)


def split_chunks(x: Tensor, size: int, dim: int) -> Tensor:
    """Make two axes, chunks and their frames, of the time axis `dim`. Zeros fill the last chunk."""
    if size == UNLIMITED or size >= x.shape[dim]:
        return x.unsqueeze(dim)
    if spare := -x.shape[dim] % size:
        x = functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, spare))
    return x.unflatten(dim, (-1, size))


def join_chunks(chunks: Tensor, num_frames: int, dim: int) -> Tensor:
    return chunks.flatten(dim, dim + 1).narrow(dim, 0, num_frames)


def idle_taps(kernel_size: int, size: int) -> int:
    """The taps at each end of a filter that never meet a frame of the same chunk."""
    return 0 if size == UNLIMITED else max(kernel_size // 2 - (size - 1), 0)


def convolve_in_chunks(x: Tensor, weight: Tensor, bias: Tensor, size: int) -> Tensor:
    """A depthwise convolution of (B, D, T) that takes each chunk as if zeros surrounded it."""
    padding = (0, weight.shape[2] // 2)
    output = functional.conv2d(split_chunks(x, size, 2), weight[:, :, None], bias, padding=padding, groups=len(weight))
    return join_chunks(output, x.shape[2], 2)
