"""Keeps the number of distinct tensor shapes small.

On a CPU, oneDNN generates code for each shape of each bf16 product. That takes about 1 ms and 0.6 MB, and `tiny` has
over 100 products, so utterances of ever new lengths would cost more in code generation than in arithmetic.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

TENSOR_CORE_STEP = 8  # A GPU's fast matrix products need every side to be a multiple of this.
_ROW_COUNTS_PER_OCTAVE = 16
# A spare row costs in proportion to the square of the width, so narrow products can afford coarser steps.
_NARROW_WIDTH, _NARROW_ROW_STEP, _WIDE_ROW_STEP = 192, 64, 16


def valid_frames(lengths: Tensor, num_frames: int) -> Tensor:
    """Return bool (B, T, 1)."""
    return (torch.arange(num_frames, device=lengths.device) < lengths[:, None])[:, :, None]


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def round_up_frames(num_frames: int, multiple: int) -> int:
    """Pad by at most about sqrt(num_frames), which leaves some 30 distinct lengths between 3 and 15 s."""
    step = math.lcm(multiple, 1 << (math.isqrt(2 * num_frames + 1).bit_length() - 1))
    return round_up(max(num_frames, 1), step)


def count_rows(x: Tensor) -> int:
    """The number of frames in (..., D), rounded up to one of a few matrix heights."""
    used = x.numel() // x.shape[-1]
    if not x.is_cpu:
        return round_up(used, TENSOR_CORE_STEP)
    least = _NARROW_ROW_STEP if x.shape[-1] <= _NARROW_WIDTH else _WIDE_ROW_STEP
    step = max((1 << used.bit_length()) // (2 * _ROW_COUNTS_PER_OCTAVE), least)
    return round_up(used, step)


def padded_linear(linear: nn.Linear, x: Tensor) -> Tensor:
    """`linear(x)`, computed on a rounded-up number of rows. Unlike `PaddedRows`, it supports autograd."""
    rows = x.flatten(0, -2)
    return linear(functional.pad(rows, (0, 0, 0, count_rows(x) - len(rows))))[: len(rows)].unflatten(0, x.shape[:-1])


class PaddedRows(NamedTuple):
    """Converts between (B, T, D) frames and a matrix with spare rows at its end, outside autograd.

    Frames that are a view of such a matrix convert without a copy. A new matrix has zeros in its spare rows. They stay
    zero in every gradient, so those of the activations need only be finite.
    """

    batch_size: int
    num_frames: int
    height: int

    @classmethod
    def of(cls, x: Tensor) -> "PaddedRows":
        return cls(x.shape[0], x.shape[1], count_rows(x))

    def matrix(self, x: Tensor) -> Tensor:
        width = x.shape[2]
        if x.is_contiguous() and (self.height * width == x.numel() or _fills_storage(x, self.height * width)):
            return x.as_strided((self.height, width), (width, 1))
        matrix = self._new_matrix(x, width)
        self.frames(matrix).copy_(x)
        return matrix

    def frames(self, matrix: Tensor) -> Tensor:
        """`matrix` must be contiguous."""
        width = matrix.shape[1]
        return matrix.as_strided((self.batch_size, self.num_frames, width), (self.num_frames * width, width, 1))

    def with_spare(self, x: Tensor) -> Tensor:
        return self.frames(self.matrix(x))

    def join(self, *parts: Tensor) -> Tensor:
        """Concatenate the channels of frames, leaving spare rows behind them."""
        return torch.cat(parts, dim=2, out=self.frames(self._new_matrix(parts[0], sum(x.shape[2] for x in parts))))

    def _new_matrix(self, like: Tensor, width: int) -> Tensor:
        matrix, used = like.new_empty(self.height, width), self.batch_size * self.num_frames
        if self.height > used:
            matrix[used:].zero_()
        return matrix


def _fills_storage(x: Tensor, num_elements: int) -> bool:
    return x.storage_offset() == 0 and x.untyped_storage().nbytes() == num_elements * x.itemsize
