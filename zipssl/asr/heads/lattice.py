"""The sum over all paths of a transducer lattice.

From node (t, u), a blank leads to (t + 1, u) and token u to (t, u + 1). Paths run from (0, 0) to (T, U).
`symbol` is (B, U, T) and `blank` is (B, U + 1, T): the log-scores of the arcs that leave each node.
Symbol scores may be -inf; blank scores must be finite. Padding holds anything.

This module, `chunks` and `pruned_loss` need only torch, and run on Python 3.9 with torch 1.13, where k2's wheels stop.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple  # noqa: TID251 (for autograd's `ctx`; our alias needs a newer Python than 3.9)

import torch
from torch import Tensor
from torch.nn import functional


class Paths(NamedTuple):
    """Each utterance's log-sum over paths, and each arc's posterior probability, which is the sum's gradient."""

    log_sum: Tensor
    symbol_occupancy: Tensor
    blank_occupancy: Tensor


Recursion = Callable[[Tensor, Tensor, Tensor, Tensor], Paths]


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(B, size), true where there is no padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def torch_recursion(symbol: Tensor, blank: Tensor, frame_lengths: Tensor, token_lengths: Tensor) -> Paths:
    """Forward and backward sums in U vectorised steps."""
    batch, num_tokens, num_frames = symbol.shape
    in_time = length_mask(frame_lengths, num_frames)[:, None, :]
    in_text = length_mask(token_lengths, num_tokens)[:, :, None]
    real_blank = in_time & length_mask(token_lengths + 1, num_tokens + 1)[:, :, None]
    # Arcs of score 0 extend each utterance from its own (T, U) to the padded corner: along row U, then up an extra
    # column. The backward sum is then the forward sum of the flipped lattice, and both run as one batch.
    blank = blank.masked_fill(~real_blank, 0.0)
    exits = blank.new_zeros(batch, num_tokens, 1).masked_fill(in_text, -torch.inf)
    symbol = torch.cat([symbol.masked_fill(~(in_time & in_text), -torch.inf), exits], dim=2)
    sums = _forward_sums(torch.cat([symbol, symbol.flip(1, 2)]), torch.cat([blank, blank.flip(1, 2)]))
    log_sum = sums[:batch, -1, -1].clone()
    before, after = sums[:batch] - log_sum[:, None, None], sums[batch:].flip(1, 2)
    symbol_occupancy = (before[:, :-1, :-1] + symbol[:, :, :-1]).add_(after[:, 1:, :-1]).exp_()
    blank_occupancy = (before[:, :, :-1] + blank).add_(after[:, :, 1:]).exp_().masked_fill_(~real_blank, 0.0)
    return Paths(log_sum, symbol_occupancy, blank_occupancy)


def _forward_sums(symbol: Tensor, blank: Tensor) -> Tensor:
    """(B, U + 1, T + 1): the log-sum over paths from the origin to each node.

    Within a row only blanks move, so with their running total taken out, the row is one log-cumsum-exp.
    Those totals reach thousands and then cancel, which is why the lattice is in float64.
    """
    blank_totals = functional.pad(blank.cumsum(2), (1, 0))
    steps = (symbol + blank_totals[:, :-1]).sub_(blank_totals[:, 1:])
    sums = torch.zeros_like(blank_totals)
    for row in range(symbol.shape[1]):
        sums[:, row + 1] = torch.logcumsumexp(sums[:, row] + steps[:, row], dim=1)
    return sums.add_(blank_totals)


def k2_recursion(symbol: Tensor, blank: Tensor, frame_lengths: Tensor, token_lengths: Tensor) -> Paths:
    """The same through k2's compiled kernel."""
    import k2

    in_time = length_mask(frame_lengths, symbol.shape[2] + 1)[:, None, :]
    symbol = functional.pad(symbol, (0, 1)).masked_fill(~in_time, -torch.inf)
    origin = torch.zeros_like(frame_lengths)
    boundary = torch.stack([origin, origin, token_lengths, frame_lengths], dim=1).long()
    log_sum, (symbol_occupancy, blank_occupancy) = k2.mutual_information_recursion(
        symbol.contiguous(), blank.contiguous(), boundary, return_grad=True
    )
    return Paths(log_sum, symbol_occupancy[:, :, :-1], blank_occupancy)


def sum_paths(
    symbol: Tensor, blank: Tensor, frame_lengths: Tensor, token_lengths: Tensor, recursion: Recursion = torch_recursion
) -> Paths:
    """`log_sum` is differentiable. The occupancies are not, and stay in float64, so that pruning sees no false ties."""
    return Paths(*_SumPaths.apply(symbol, blank, frame_lengths, token_lengths, recursion))


class _SumPaths(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, symbol: Tensor, blank: Tensor, frame_lengths: Tensor, token_lengths: Tensor, recursion: Recursion
    ) -> tuple[Tensor, Tensor, Tensor]:
        paths = recursion(symbol.detach().double(), blank.detach().double(), frame_lengths, token_lengths)
        # Vanishing occupancies would fill the backward pass with subnormal numbers, which CPUs are slow at.
        ctx.save_for_backward(*(functional.threshold(arcs, 1e-15, 0.0).to(symbol.dtype) for arcs in paths[1:]))
        ctx.mark_non_differentiable(paths.symbol_occupancy, paths.blank_occupancy)
        ctx.set_materialize_grads(False)
        return paths.log_sum.to(symbol.dtype), paths.symbol_occupancy, paths.blank_occupancy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        symbol_occupancy, blank_occupancy = ctx.saved_tensors
        scale = grads[0][:, None, None]
        return symbol_occupancy * scale, blank_occupancy * scale, None, None, None
