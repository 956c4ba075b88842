"""The optimisers on offer, behind one small interface."""

from collections.abc import Callable
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from zipssl.optim.flat import FlatGroup
from zipssl.optim.scaled_adam import BETA1, BETA2, OptimizerState, ScaledAdam


class Optimizer(Protocol):
    def grad_norm(self) -> Tensor:
        """The gradients' norm, as a tensor on the device. It is finite only if they are."""

    def step(self, lr: float, grad_norm: float | None = None) -> None:
        """Pass the value of a call to `grad_norm()` on these gradients, and this never waits for the device."""

    def state_dict(self) -> OptimizerState: ...

    def load_state_dict(self, state: OptimizerState) -> None: ...


def build_optimizer(
    name: Literal["scaled-adam", "adamw", "muon"], group: FlatGroup, is_compiled: bool = False
) -> Optimizer:
    """ScaledAdam's rate is relative to each tensor's size. The others' is absolute, and must be far smaller."""
    if name == "scaled-adam":
        return ScaledAdam(group, is_compiled)
    hidden: list[Parameter] = []
    others: list[Parameter] = []
    for key, parameter in zip(group.names, group.parameters, strict=True):
        is_hidden_matrix = parameter.ndim == 2 and "layers" in key.split(".")
        (hidden if name == "muon" and is_hidden_matrix else others).append(parameter)
    # No weight decay, as in ScaledAdam: it would also shrink frozen tensors.
    parts: dict[str, torch.optim.Optimizer] = {}
    if others:
        parts["adamw"] = torch.optim.AdamW(others, betas=(BETA1, BETA2), weight_decay=0.0, fused=True)
    if hidden:  # Scaled to AdamW's step size, so that one rate serves both.
        parts["muon"] = torch.optim.Muon(hidden, weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
    return _TorchOptimizers(parts, group.grads)


class _NoBf16OnCpu(TorchFunctionMode):
    """torch's Muon always multiplies in bf16. On a CPU that must emulate it, that makes training 9 times slower."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func is torch.Tensor.bfloat16 and args[0].is_cpu:
            return args[0].clone()
        return func(*args, **kwargs or {})


class _TorchOptimizers:
    def __init__(self, parts: dict[str, torch.optim.Optimizer], grads: Tensor) -> None:
        self.parts, self._grads = parts, grads

    def grad_norm(self) -> Tensor:
        return torch.dot(self._grads, self._grads).sqrt()

    def step(self, lr: float, grad_norm: float | None = None) -> None:
        for optimizer in self.parts.values():
            optimizer.param_groups[0]["lr"] = lr
            with _NoBf16OnCpu():
                optimizer.step()

    def state_dict(self) -> OptimizerState:
        return {name: optimizer.state_dict() for name, optimizer in self.parts.items()}

    def load_state_dict(self, state: OptimizerState) -> None:
        for name, optimizer in self.parts.items():
            optimizer.load_state_dict(state[name])
