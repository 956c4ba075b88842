"""What one module of a fast layer works with: its parameters, its draws and the tensors kept for its backward pass."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from zipssl.models.shapes import PaddedRows
from zipssl.models.zipformer.draws import ModuleDraws
from zipssl.models.zipformer.fast import products
from zipssl.models.zipformer.layer import Timeline


@dataclass
class Site:
    timeline: Timeline
    rows: PaddedRows
    draws: ModuleDraws
    # These stay in fp32, and are narrowed at each use: a narrow copy kept for the backward pass would outweigh
    # the activations of the widest stack.
    parameters: dict[str, Tensor] = field(default_factory=dict)
    saved: dict[str, Tensor] = field(default_factory=dict)
    grads: dict[str, Tensor] = field(default_factory=dict)

    def fires(self, point: str) -> bool:
        return point in self.draws.adjustments

    def watch(self, point: str, x: Tensor) -> None:
        """Keep `x` only if a regulariser will look at it."""
        if self.fires(point):
            self.saved[point] = x

    def adjust(self, point: str, grad: Tensor) -> Tensor:
        return self.draws.adjust(point, self.saved[point], grad) if self.fires(point) else grad

    def linear(self, name: str, x: Tensor, plus: Tensor | None = None) -> Tensor:
        matrix = self.saved[name] = self.rows.matrix(x)
        weight, bias = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]
        return self.rows.frames(
            products.linear(matrix, weight, bias, plus=None if plus is None else self.rows.matrix(plus))
        )

    def subtract_linear(self, name: str, x: Tensor, minuend: float) -> Tensor:
        """`minuend - linear(x)`, without a pass over the output or the weights."""
        matrix = self.saved[name] = self.rows.matrix(x)
        weight, bias = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]
        return self.rows.frames(products.linear(-matrix, weight, minuend - bias))

    def note_linear_grads(self, name: str, grad: Tensor) -> Tensor:
        """Work out the gradients of a Linear's parameters from that of its output, returned as a matrix."""
        matrix = self.rows.matrix(grad)
        self.grads[f"{name}.weight"] = matrix.t().mm(self.saved[name])
        self.grads[f"{name}.bias"] = matrix.sum(dim=0)
        return matrix

    def leave(self, hidden: Tensor, residual: Tensor) -> Tensor:
        """End a branch: project its hidden frames and add them to the residual."""
        if self.draws.keep is None and not self.fires("output"):
            return self.linear("out_proj", hidden, plus=residual)
        output = self.linear("out_proj", hidden)
        if self.fires("output"):
            self.saved["output"] = output.clone()
        if self.draws.keep is None:
            return output.add_(residual)
        return torch.addcmul(residual, output, self.draws.keep, out=output)

    def leave_backward(self, residual_grad: Tensor) -> Tensor:
        """Return the gradient of the hidden frames."""
        matrix = self.note_linear_grads("out_proj", self.adjust("output", self.draws.drop(residual_grad)))
        return self.rows.frames(matrix.mm(self.parameters["out_proj.weight"].to(matrix.dtype)))

    def enter_backward(self, grad: Tensor, residual_grad: Tensor) -> None:
        """Take the gradient of `in_proj`'s output, and add that of its input to `residual_grad` in place.

        `residual_grad` must have its spare rows.
        """
        matrix = self.note_linear_grads("in_proj", grad)
        self.rows.matrix(residual_grad).addmm_(matrix, self.parameters["in_proj.weight"].to(matrix.dtype))
