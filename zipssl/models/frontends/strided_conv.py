"""The waveform front end's convolutions as matrix products, for fp32 on a CPU.

oneDNN's convolution is not used there, because with AVX-512 its backward pass can take three times as long.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from zipssl.models.autograd import AutogradContext


def convolve_as_products(conv: nn.Conv1d, x: Tensor) -> Tensor:
    """(B, T, C) -> (B, T', C'), for a kernel at least as wide as its stride, and no padding."""
    output = _StridedConv.apply(x.contiguous(), conv.weight.mT.flatten(1), conv.kernel_size[0], conv.stride[0])
    return output if conv.bias is None else output + conv.bias


class _StridedConv(torch.autograd.Function):
    """`filters` is (C', kernel * C), in the order in which a window's values lie in memory."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, filters: Tensor, kernel: int, stride: int) -> Tensor:
        ctx.save_for_backward(x, filters)
        ctx.sizes = kernel, stride
        output = x.new_empty(len(x), (x.shape[1] - kernel) // stride + 1, len(filters))
        for frames, row in zip(x, output, strict=True):
            for columns, windows in _windows(frames, kernel, stride):
                row.addmm_(windows, filters[:, columns].T, beta=bool(columns.start))
        return output

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, filters), (kernel, stride) = ctx.saved_tensors, ctx.sizes
        grad, filters_grad = grad.contiguous(), torch.zeros_like(filters)
        for frames, row in zip(x, grad, strict=True):
            for columns, windows in _windows(frames, kernel, stride):
                filters_grad[:, columns].addmm_(row.T, windows)
        if not ctx.needs_input_grad[0]:
            return None, filters_grad, None, None
        x_grad = torch.empty_like(x)
        x_grad[:, grad.shape[1] * stride :] = 0  # the first product below overwrites all the frames before these
        for frames, row in zip(x_grad, grad, strict=True):
            for columns, windows in _windows(frames, kernel, stride):
                windows.addmm_(row, filters[:, columns], beta=bool(columns.start))
        return x_grad, filters_grad, None, None


def _windows(frames: Tensor, kernel: int, stride: int) -> Iterator[tuple[slice, Tensor]]:
    """The windows of (T, C) frames, `stride` taps at a time: these never overlap, so BLAS needs no copy."""
    channels = frames.shape[1]
    whole = frames.view(-1).unfold(0, kernel * channels, stride * channels)
    for tap in range(0, kernel, stride):
        columns = slice(tap * channels, (tap + stride) * channels)
        yield columns, whole[:, columns]
