"""Matrix products and convolutions, in the forms that are quickest for tensors whose channels come last."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional


def linear(rows: Tensor, weight: Tensor, bias: Tensor, plus: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias + plus`, in the precision of `rows`."""
    weight = weight.to(rows.dtype)
    if _can_fuse(rows) and plus is None:  # This form also takes the bias unrounded.
        return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    bias = bias.to(rows.dtype)
    if _can_fuse(rows):
        return torch.ops.mkldnn._linear_pointwise.binary(rows, plus, weight, bias, "add")
    product = functional.linear(rows, weight, bias)
    return product if plus is None else product.add_(plus)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve each channel of (B, T, D) with its own row of the (D, 1, K) weights, keeping the length."""
    kernel = weight.to(x.dtype)[:, :, None]
    bias = None if bias is None else bias.to(x.dtype)
    image = x[:, None].permute(0, 3, 1, 2)
    output = functional.conv2d(image, kernel, bias, padding=(0, weight.shape[2] // 2), groups=len(weight))
    return output[:, :, 0].mT


def depthwise_weight_grad(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    shortfall = weight.shape[2] - x.shape[1]
    if shortfall > 0:  # oneDNN is 30 times slower on an input shorter than the filter.
        grad, x = (functional.pad(frames, (0, 0, 0, shortfall)) for frames in (grad, x))
    # Time is the image's height here: oneDNN's kernel for this gradient refuses wide filters, but takes tall ones.
    grad, x = (frames[:, :, None].permute(0, 3, 1, 2) for frames in (grad, x))
    padding = (weight.shape[2] // 2, 0)
    return torch.ops.aten.convolution_backward.default(
        grad, x, weight.to(x.dtype)[..., None], None, (1, 1), padding, (1, 1), False, (0, 0), len(weight), (0, 1, 0)
    )[1][..., 0]


def _can_fuse(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and _has_fused_bf16()


@cache
def _has_fused_bf16() -> bool:
    """oneDNN can add a bias, or a second tensor, while a product is still in registers. torch may drop these ops."""
    has_ops = all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_is_mkldnn_bf16_supported"))
    return has_ops and torch.ops.mkldnn._is_mkldnn_bf16_supported()
