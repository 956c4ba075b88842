"""Copies of the layers in the working precision, so that weights are cast once per update, by one kernel."""

import copy
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.autograd import AutogradContext, custom_op

Layer = TypeVar("Layer", bound=nn.Module)


class WorkingLayers(Generic[Layer]):
    """`values` and `grads` are the flat buffers that the layers' parameters and their gradients are views of.

    As under autocast, only Linear and Conv1d parameters are cast ("narrow"). The others ("wide") are views of `values`.
    """

    def __init__(self, layers: Iterable[Layer], values: Tensor, grads: Tensor, dtype: torch.dtype) -> None:
        self._values, self._grads = values, grads
        self._narrow_values, self._narrow_grads = (torch.zeros_like(values, dtype=dtype) for _ in range(2))
        self._narrow: list[Tensor] = []
        self._wide: list[Tensor] = []
        self.copies = {layer: self._copy(layer) for layer in layers}
        self._narrow_targets, self._wide_targets = (_views(grads, each) for each in (self._narrow, self._wide))
        self._staging_targets = _views(self._narrow_grads, self._narrow)
        self._is_first_pass = False

    def cast_weights(self) -> None:
        """Start an update, once `grads` are zero. The gradients of a backward pass that failed are forgotten."""
        self._narrow_values.copy_(self._values)
        self._is_first_pass = True
        _take_grads(self._narrow + self._wide)

    def collect_grads(self) -> None:
        """Add the last backward pass's gradients to the flat buffer, in a few kernels rather than one per tensor."""
        if narrow_grads := _take_grads(self._narrow):  # none if the plain layers ran
            torch._foreach_add_(self._wide_targets, _take_grads(self._wide))
            # torch copies many tensors between precisions in one kernel, but cannot add them so.
            torch._foreach_copy_(self._narrow_targets if self._is_first_pass else self._staging_targets, narrow_grads)
            if not self._is_first_pass:
                self._grads += self._narrow_grads
        self._is_first_pass = False

    def _copy(self, layer: Layer) -> Layer:
        stand_ins: dict[int, nn.Parameter] = {}
        for module in layer.modules():
            is_product = isinstance(module, nn.Linear | nn.Conv1d)
            weights = list(module.parameters(recurse=False))
            buffer = self._narrow_values if is_product else self._values
            copies = [nn.Parameter(view) for view in _views(buffer, weights)]
            (self._narrow if is_product else self._wide).extend(copies)
            stand_ins |= zip(map(id, weights), copies, strict=True)
        working = copy.deepcopy(layer, stand_ins)
        for module in working.modules():
            if isinstance(module, nn.Linear) and module.bias is not None:
                module.__class__ = _Linear
        return working


def _views(buffer: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Views of `buffer` at the offsets that these weights have in their own flat buffer."""
    return [buffer.as_strided(weight.shape, weight.stride(), weight.storage_offset()) for weight in weights]


def _take_grads(weights: Sequence[Tensor]) -> list[Tensor]:
    grads = [weight.grad for weight in weights if weight.grad is not None]
    for weight in weights:
        weight.grad = None
    return grads


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _BiasGrad.apply(functional.linear(x, self.weight, self.bias.detach()), self.bias)


class _BiasGrad(torch.autograd.Function):
    """Leaves a bias's gradient to torch's own sum, which is one kernel. The compiler's would be two."""

    @staticmethod
    def forward(ctx: AutogradContext, output: Tensor, bias: Tensor) -> Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.ops.zipssl.sum_frames(grad)


@custom_op("(Tensor x) -> Tensor", lambda x: x.new_empty(x.shape[2]))
def sum_frames(x: Tensor) -> Tensor:
    return x.sum(dim=(0, 1))
