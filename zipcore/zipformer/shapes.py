"""Keeps the number of distinct tensor shapes small.

On a CPU, oneDNN generates code for each shape of each bf16 product. That takes about 1 ms and 0.6 MB, and `tiny` has
over 100 products, so utterances of ever new lengths would cost more in code generation than in arithmetic.
"""

import math
import os

import torch
from torch import Tensor, nn
from torch.nn import functional

# The default of 1,024 kernels is too few even so. These are read at the first product.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "4096")
os.environ.setdefault("LRU_CACHE_CAPACITY", "4096")

_ROW_COUNTS_PER_OCTAVE = 16
_MIN_ROW_STEP = 16


def round_up_frames(num_frames: int, multiple: int) -> int:
    """Add at most about the square root, which leaves some 30 lengths between 3 and 15 s."""
    step = math.lcm(multiple, 1 << (math.isqrt(2 * num_frames + 1).bit_length() - 1))
    return max(-(-num_frames // step), 1) * step


def round_up_rows(num_rows: int) -> int:
    step = max((1 << num_rows.bit_length()) // (2 * _ROW_COUNTS_PER_OCTAVE), _MIN_ROW_STEP)
    return -(-num_rows // step) * step


def as_rows(x: Tensor) -> Tensor:
    """(B, T, D) as a matrix, which on a CPU ends in spare rows that round its height up.

    A tensor from `from_rows` still has its spare rows behind it, and is not copied. Otherwise they are zero. Products
    keep a gradient's spare rows at zero, so those of the activations, which are merely finite, never count.
    """
    width = x.shape[-1]
    used, height = _count_rows(x)
    if x.is_contiguous() and (height == used or _fills_storage(x, height * width)):
        return x.as_strided((height, width), (width, 1))
    rows = _new_rows(x, width)
    from_rows(rows, x).copy_(x)
    return rows


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    """View a contiguous matrix without its spare rows, with the B and T of `like`."""
    batch_size, num_frames, width = like.shape[0], like.shape[1], rows.shape[1]
    return rows.as_strided((batch_size, num_frames, width), (num_frames * width, width, 1))


def with_spare_rows(x: Tensor) -> Tensor:
    """`x`, laid out so that `as_rows` need not copy it."""
    return from_rows(as_rows(x), x)


def join_channels(*parts: Tensor) -> Tensor:
    """Concatenate along the last axis, with spare rows."""
    rows = _new_rows(parts[0], sum(part.shape[-1] for part in parts))
    return torch.cat(parts, dim=-1, out=from_rows(rows, parts[0]))


def project(linear: nn.Linear, x: Tensor) -> Tensor:
    """`linear(x)` under autograd, for inputs whose number of rows changes with every batch."""
    used, height = _count_rows(x)
    rows = linear(functional.pad(x.flatten(0, -2), (0, 0, 0, height - used)))
    return rows[:used].unflatten(0, x.shape[:-1])


def _fills_storage(x: Tensor, num_elements: int) -> bool:
    return x.storage_offset() == 0 and x.untyped_storage().nbytes() == num_elements * x.itemsize


def _count_rows(x: Tensor) -> tuple[int, int]:
    """Without and with the spare ones."""
    used = x.numel() // x.shape[-1]
    return used, round_up_rows(used) if x.is_cpu else used


def _new_rows(like: Tensor, width: int) -> Tensor:
    used, height = _count_rows(like)
    rows = like.new_empty(height, width)
    if height > used:
        rows[used:].zero_()
    return rows
