"""Parameters and gradients as views of two flat buffers: one all-reduce, and an optimiser step of a few kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any  # noqa: TID251

import torch
from torch import Tensor
from torch.nn import Parameter

OptimizerState = Mapping[str, Any]  # untyped, as torch's optimisers give it

# Each tensor starts on a multiple of this, so a buffer is also a matrix whose every row belongs to one tensor.
ROW_SIZE = 256


def rows_needed(parameter: Tensor) -> int:
    return -(-parameter.numel() // ROW_SIZE)


@dataclass(frozen=True)
class FlatGroup:
    """Parameters that share a learning rate. The gaps between them in `values` and `grads` stay zero."""

    names: list[str]
    parameters: list[Parameter]
    values: Tensor
    grads: Tensor


class RowOwners:
    """Which of a group's parameters each row of its buffers belongs to."""

    def __init__(self, group: FlatGroup) -> None:
        device = group.values.device
        sizes = torch.tensor([parameter.numel() for parameter in group.parameters])
        row_counts = torch.tensor([rows_needed(parameter) for parameter in group.parameters])
        self._sizes, self._row_counts = sizes.to(device), row_counts.to(device)
        self.is_scalar = (sizes == 1).to(device)
        self.of_rows = torch.repeat_interleave(row_counts)[:, None].to(device)
        self.scalar_rows = (row_counts.cumsum(0) - 1)[sizes == 1].to(device)

    def sum(self, row_values: Tensor) -> Tensor:
        """Each tensor's sum of a number per row. Unlike index_add, this adds in a fixed order on a GPU too."""
        return torch.segment_reduce(row_values.double(), "sum", lengths=self._row_counts, unsafe=True).float()

    def rms(self, rows: Tensor) -> Tensor:
        return (self.sum(torch.linalg.vector_norm(rows, dim=1).square()) / self._sizes).sqrt()


class FlatParameters:
    """Make this once the model is on its device. Clear gradients with `grads.zero_()`, never by setting None."""

    def __init__(self, groups: dict[str, list[tuple[str, Parameter]]], tail_size: int = 0) -> None:
        parameters = [parameter for group in groups.values() for _, parameter in group]
        if len({id(parameter) for parameter in parameters}) != len(parameters):
            raise ValueError("A parameter is listed twice.")
        size = ROW_SIZE * sum(map(rows_needed, parameters))
        self.values = torch.zeros(size, dtype=torch.float32, device=parameters[0].device)
        # What the ranks all-reduce: the gradients, then a `tail` for the loop's loss sums and fault flags.
        self.grads_and_tail = self.values.new_zeros(size + tail_size)
        self.grads, self.tail = self.grads_and_tail[:size], self.grads_and_tail[size:]

        self.groups: dict[str, FlatGroup] = {}
        offset = 0
        for name, group in groups.items():
            start = offset
            for _, parameter in group:
                span = slice(offset, offset + parameter.numel())
                parameter.data = self.values[span].view(parameter.shape).copy_(parameter.detach())
                parameter.grad = self.grads[span].view(parameter.shape)
                # Lets autograd add a bf16 gradient without an fp32 copy. torch 2.9 ignores this, and makes the copy.
                parameter.grad_dtype = None
                offset += ROW_SIZE * rows_needed(parameter)
            self.groups[name] = FlatGroup(
                names=[key for key, _ in group],
                parameters=[parameter for _, parameter in group],
                values=self.values[start:offset],
                grads=self.grads[start:offset],
            )
