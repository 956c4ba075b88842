"""The centred depthwise convolution of (B, T, D) frames, with no transposing, and its gradients."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.autograd import AutogradContext, custom_op


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve each channel of (B, T, D) with its own row of the (D, 1, K) weights, keeping the length."""
    kernel = weight.to(x.dtype)[:, :, None]
    bias = None if bias is None else bias.to(x.dtype)
    image = x[:, None].permute(0, 3, 1, 2)
    output = functional.conv2d(image, kernel, bias, padding=(0, weight.shape[2] // 2), groups=len(weight))
    return output[:, :, 0].mT


def weight_grad(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    shortfall = weight.shape[2] - x.shape[1]
    if shortfall > 0:  # oneDNN is 30 times slower on an input shorter than the filter.
        grad, x = (functional.pad(frames, (0, 0, 0, shortfall)) for frames in (grad, x))
    # Time is the image's height here: oneDNN's kernel for this gradient refuses wide filters, but takes tall ones.
    grad, x = (frames[:, :, None].permute(0, 3, 1, 2) for frames in (grad, x))
    padding = (weight.shape[2] // 2, 0)
    return torch.ops.aten.convolution_backward.default(
        grad, x, weight.to(x.dtype)[..., None], None, (1, 1), padding, (1, 1), False, (0, 0), len(weight), (0, 1, 0)
    )[1][..., 0]


class Depthwise(nn.Conv1d):
    """Takes (B, T, D), and has no bias."""

    def __init__(self, dim: int, kernel_size: int) -> None:
        super().__init__(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim, bias=False)

    def forward(self, x: Tensor, is_fast: bool = False) -> Tensor:
        return _Convolve.apply(x, self.weight) if is_fast else super().forward(x.mT).mT


class _Convolve(torch.autograd.Function):
    """Its operators also hide the convolution from the compiler, which would recompile for each choice of kernel."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.zipssl.convolve_frames(x, weight)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), grad, ops = ctx.saved_tensors, grad.contiguous(), torch.ops.zipssl
        return ops.convolve_frames(grad, weight.flip(2)), ops.filter_grad(x, grad, weight)


@custom_op("(Tensor x, Tensor weight) -> Tensor", lambda x, _: x.new_empty(x.shape))
def convolve_frames(x: Tensor, weight: Tensor) -> Tensor:
    return convolve(x, weight).contiguous()


@custom_op("(Tensor x, Tensor grad, Tensor weight) -> Tensor", lambda x, _, weight: x.new_empty(weight.shape))
def filter_grad(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    return weight_grad(x, grad, weight).contiguous()


def draw_narrow_(filters: Tensor, norm: float, reach_frames: float = 1.5) -> Tensor:
    """The nearest frames say most about a sound, so these first filters are narrow."""
    distances = (torch.arange(filters.shape[2]) - filters.shape[2] // 2).abs()
    filters.normal_().mul_(torch.exp(-distances / reach_frames))
    return filters.mul_(norm / filters.norm(dim=2, keepdim=True))
