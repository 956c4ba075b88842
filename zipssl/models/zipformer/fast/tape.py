"""One module's state in the hand-written path: parameters, draws, saved tensors and gradients."""

from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.models.shapes import PaddedRows
from zipssl.models.zipformer.draws import ModuleDraws
from zipssl.models.zipformer.layer import FrameInfo


@dataclass
class ModuleTape:
    frame_info: FrameInfo
    rows: PaddedRows
    draws: ModuleDraws
    # In fp32, and cast at each use: saved bf16 copies would take more memory than the widest stack's activations.
    parameters: dict[str, Tensor] = field(default_factory=dict)
    saved: dict[str, Tensor] = field(default_factory=dict)
    grads: dict[str, Tensor] = field(default_factory=dict)

    def fires(self, point: str) -> bool:
        return point in self.draws.adjustments

    def save_if_fired(self, point: str, x: Tensor) -> None:
        if self.fires(point):
            self.saved[point] = x

    def adjust(self, point: str, grad: Tensor) -> Tensor:
        return self.draws.adjust(point, self.saved[point], grad) if self.fires(point) else grad

    def linear(self, name: str, x: Tensor, plus: Tensor | None = None) -> Tensor:
        matrix = self.saved[name] = self.rows.matrix(x)
        weight, bias = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]
        return self.rows.frames(_linear(matrix, weight, bias, plus=None if plus is None else self.rows.matrix(plus)))

    def subtract_linear(self, name: str, x: Tensor, minuend: float) -> Tensor:
        """`minuend - linear(x)`, without a pass over the output or the weights."""
        matrix = self.saved[name] = self.rows.matrix(x)
        weight, bias = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]
        return self.rows.frames(_linear(-matrix, weight, minuend - bias))

    def _parameter_grads(self, name: str, grad: Tensor) -> Tensor:
        """Store the gradients of a Linear's parameters. Return `grad`, that of its output, as a matrix."""
        matrix = self.rows.matrix(grad)
        self.grads[f"{name}.weight"] = matrix.t().mm(self.saved[name])
        self.grads[f"{name}.bias"] = matrix.sum(dim=0)
        return matrix

    def add_branch(self, hidden: Tensor, residual: Tensor) -> Tensor:
        """`residual + out_proj(hidden)`, for the utterances that do not skip the module."""
        if self.draws.keep is None and not self.fires("output"):
            return self.linear("out_proj", hidden, plus=residual)
        output = self.linear("out_proj", hidden)
        if self.fires("output"):
            self.saved["output"] = output.clone()
        if self.draws.keep is None:
            return output.add_(residual)
        return torch.addcmul(residual, output, self.draws.keep, out=output)

    def out_proj_backward(self, residual_grad: Tensor) -> Tensor:
        """Return the gradient of the hidden frames."""
        matrix = self._parameter_grads("out_proj", self.adjust("output", self.draws.drop(residual_grad)))
        return self.rows.frames(matrix.mm(self.parameters["out_proj.weight"].to(matrix.dtype)))

    def in_proj_backward(self, grad: Tensor, residual_grad: Tensor) -> None:
        """Add the gradient of `in_proj`'s input to `residual_grad`, which must have its spare rows, in place."""
        matrix = self._parameter_grads("in_proj", grad)
        self.rows.matrix(residual_grad).addmm_(matrix, self.parameters["in_proj.weight"].to(matrix.dtype))


def _linear(rows: Tensor, weight: Tensor, bias: Tensor, plus: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias + plus`, in the precision of `rows`."""
    weight = weight.to(rows.dtype)
    if rows.dtype == torch.bfloat16 and _has_fused_bf16():
        if plus is None:  # This form also takes the bias unrounded.
            return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(rows, plus, weight, bias.to(rows.dtype), "add")
    product = functional.linear(rows, weight, bias.to(rows.dtype))
    return product if plus is None else product.add_(plus)


@cache
def _has_fused_bf16() -> bool:
    """oneDNN can add a bias, or a second tensor, while a product is still in registers. torch may drop these ops."""
    has_ops = all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_is_mkldnn_bf16_supported"))
    return has_ops and torch.ops.mkldnn._is_mkldnn_bf16_supported()
