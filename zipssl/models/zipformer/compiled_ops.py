"""Forms of a layer's operations for `torch.compile`. They give the plain forms' results with fewer kernels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.models.autograd import AutogradContext, custom_op
from zipssl.models.shapes import TENSOR_CORE_STEP, round_up
from zipssl.models.zipformer.chunks import convolve_in_chunks, join_chunks, split_chunks


class SharedAttention(NamedTuple):
    """The attention weights that a layer's modules share. `slots` is empty unless compiled: see `_SharedGrad`."""

    weights: Tensor  # (B, H, T, T), queries by keys
    slots: list[Tensor]

    @classmethod
    def of(cls, weights: Tensor, value_dim: int, is_compiled: bool) -> "SharedAttention":
        if not is_compiled:
            return cls(weights, [])
        weights, *slots = _SharedGrad.apply(weights, round_up(value_dim, TENSOR_CORE_STEP))
        return cls(weights, list(slots))  # torch 2.9 traces `slots` as a tuple

    def mix(self, values: Tensor) -> Tensor:
        """(B, H, T, size) -> (B, H, T, size)"""
        if not self.slots:
            return self.weights @ values
        aligned = functional.pad(values, (0, -values.shape[3] % TENSOR_CORE_STEP))
        return _Mix.apply(self.weights.detach(), aligned, self.slots.pop(), self.slots.pop())[..., : values.shape[3]]


class _SharedGrad(torch.autograd.Function):
    """Writes the T x T gradient of the weights once, instead of once for each self-attention module and then summing.

    Each module's part is `output_grad @ values.mT`. `_Mix` returns those two factors as the gradients of dummy "slots".
    """

    @staticmethod
    def forward(ctx: AutogradContext, weights: Tensor, size: int) -> tuple[Tensor, ...]:
        return weights.view_as(weights), *(weights.new_zeros(*weights.shape[:3], size) for _ in range(4))

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor, *factors: Tensor) -> tuple[Tensor, None]:
        output_grads, values = torch.cat([*factors[1::2], *factors[::2]], dim=3).chunk(2, dim=3)
        return grad + output_grads @ values.mT, None


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext, weights: Tensor, values: Tensor, grad_slot: Tensor, values_slot: Tensor
    ) -> Tensor:
        values = values.contiguous()
        ctx.save_for_backward(weights, values)
        return weights @ values

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, values = ctx.saved_tensors
        grad = grad.contiguous()
        return None, weights.mT @ grad, grad, values


class DepthwiseConv(torch.autograd.Function):
    """Hides the convolution from the compiler, which would recompile whenever the sizes select another kernel.

    With `chunk_size`, a number on the host, each chunk is convolved alone.
    """

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, bias: Tensor, chunk_size: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, *([] if chunk_size is None else [chunk_size]))
        return torch.ops.zipssl.depthwise(x, weight, bias, chunk_size)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.ops.zipssl.depthwise_backward(grad.contiguous(), *ctx.saved_tensors), None


@custom_op("(Tensor x, Tensor weight, Tensor bias, Tensor? chunk_size) -> Tensor", lambda x, *_: x.new_empty(x.shape))
def depthwise(x: Tensor, weight: Tensor, bias: Tensor, chunk_size: Tensor | None) -> Tensor:
    if chunk_size is not None:
        return convolve_in_chunks(x, weight, bias, int(chunk_size)).contiguous()
    return functional.conv1d(x, weight, bias, padding=weight.shape[2] // 2, groups=len(weight)).contiguous()


@custom_op(
    "(Tensor grad, Tensor x, Tensor weight, Tensor? chunk_size=None) -> (Tensor, Tensor, Tensor)",
    lambda _, x, weight, *__: (x.new_empty(x.shape), weight.new_empty(weight.shape), weight.new_empty(weight.shape[0])),
)
def depthwise_backward(grad: Tensor, x: Tensor, weight: Tensor, chunk_size: Tensor | None = None) -> tuple[Tensor, ...]:
    num_frames, padding = x.shape[2], [weight.shape[2] // 2]
    if chunk_size is not None:
        grad, x = (split_chunks(each, int(chunk_size), 2) for each in (grad, x))
        weight, padding = weight[:, :, None], [0, *padding]
    ones, zeros = [1] * len(padding), [0] * len(padding)
    x_grad, weight_grad, bias_grad = torch.ops.aten.convolution_backward.default(
        grad, x, weight, [len(weight)], ones, padding, ones, False, zeros, len(weight), [True] * 3
    )
    if chunk_size is not None:
        x_grad, weight_grad = join_chunks(x_grad, num_frames, 2), weight_grad[:, :, 0]
    return x_grad.contiguous(), weight_grad.contiguous(), bias_grad.contiguous()
