"""The optimisers on offer, behind one small interface."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from zipssl.optim.flat import FlatGroup, OptimizerState
from zipssl.optim.muon import Muon
from zipssl.optim.rubik import Rubik
from zipssl.optim.scaled_adam import BETA1, BETA2, ScaledAdam
from zipssl.optim.schedules import OptimizerName


class Optimizer(Protocol):
    def grad_norm(self) -> Tensor:
        """The gradients' norm, as a tensor on the device. It is finite only if they are."""

    def step(self, lr: float, grad_norm: float | None = None) -> None:
        """Pass the value of a call to `grad_norm()` on these gradients, and this never waits for the device."""

    def state_dict(self) -> OptimizerState: ...

    def load_state_dict(self, state: OptimizerState) -> None: ...


def build_optimizer(
    name: OptimizerName,
    group: FlatGroup,
    is_compiled: bool = False,
    dtype: torch.dtype = torch.float32,
    takes_over: bool = False,
) -> Optimizer:
    """`dtype` is the run's precision, and `takes_over` says that these weights have been trained before.

    The rates of ScaledAdam and Rubik are relative to each tensor's size. The others' are absolute, and far smaller.
    """
    if name == "rubik":  # fp16 lacks the range of a gradient
        return Rubik(group, torch.float32 if dtype == torch.float16 else dtype, keeps_sizes=takes_over)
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
    if hidden:
        parts["muon"] = Muon(hidden)
    return _TorchOptimizers(parts, group.grads)


class _TorchOptimizers:
    def __init__(self, parts: dict[str, torch.optim.Optimizer], grads: Tensor) -> None:
        self.parts, self._grads = parts, grads

    def grad_norm(self) -> Tensor:
        return torch.dot(self._grads, self._grads).sqrt()

    def step(self, lr: float, grad_norm: float | None = None) -> None:
        for optimizer in self.parts.values():
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()

    def state_dict(self) -> OptimizerState:
        return {name: optimizer.state_dict() for name, optimizer in self.parts.items()}

    def load_state_dict(self, state: OptimizerState) -> None:
        for name, optimizer in self.parts.items():
            optimizer.load_state_dict(state[name])
