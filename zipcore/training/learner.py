"""The tensors that a run changes: weights, optimiser states, and the running average of the weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zipcore.optim.build import Optimizer, build_optimizer
from zipcore.optim.flat import FlatParameters
from zipcore.training.settings import OptimizerName

# The n-th snapshot weighs about n^8, which centres the average on the last tenth of a run of any length.
_AVERAGE_POWER = 8


class Learner:
    def __init__(
        self, model: nn.Module, optimizer_name: OptimizerName, tail_size: int, is_compiled: bool = False
    ) -> None:
        self.model = model
        groups: dict[str, list[tuple[str, nn.Parameter]]] = {"encoder": [], "head": []}
        for name, weight in model.named_parameters():
            groups["encoder" if name.startswith("encoder.") else "head"].append((name, weight))
        self.flat = FlatParameters(groups, tail_size)
        self.optimizer_name, self.is_compiled = optimizer_name, is_compiled
        self._optimizers = {name: self._new_optimizer(name) for name in groups}
        self._average = torch.zeros_like(self.flat.values)

    def measure(self) -> Tensor:
        """The norms of the gradients, which the caller can read from the device together with its own numbers."""
        return torch.stack([self._optimizers[name].measure() for name in ("head", "encoder")])

    def step(self, head_lr: float, encoder_lr: float | None, measured: Sequence[float] | None = None) -> None:
        """With no rate the encoder is held, and its optimiser does not count the step."""
        head, encoder = measured or self.measure().tolist()
        self._optimizers["head"].step(head_lr, head)
        if encoder_lr is not None:
            self._optimizers["encoder"].step(encoder_lr, encoder)

    def add_to_average(self, num_averaged: int) -> None:
        self._average.lerp_(self.flat.values, (_AVERAGE_POWER + 1) / (num_averaged + _AVERAGE_POWER + 1))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        latest = self.flat.values.clone()
        self.flat.values.copy_(self._average)
        try:
            yield
        finally:
            self.flat.values.copy_(latest)

    def weights(self) -> dict[str, Tensor]:
        """Copies: views of the flat buffer would drag all of it into any file that holds one of them."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}

    def state_dict(self) -> dict[str, Any]:
        optimizers = {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}
        return {"optimizer": self.optimizer_name, "optimizers": optimizers, "average": self._average}

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        """An optimiser other than the checkpoint's starts afresh."""
        self.model.load_state_dict(checkpoint["model"])
        saved = checkpoint["training"]["learner"]
        self._average.copy_(saved["average"])
        for name in self.flat.groups:
            self._optimizers[name] = self._new_optimizer(name)
            if saved["optimizer"] == self.optimizer_name:
                self._optimizers[name].load_state_dict(saved["optimizers"][name])

    def stop_compiling(self) -> None:
        self.is_compiled = False
        for name, optimizer in self._optimizers.items():
            self._optimizers[name] = self._new_optimizer(name)
            self._optimizers[name].load_state_dict(optimizer.state_dict())

    def _new_optimizer(self, group: str) -> Optimizer:
        return build_optimizer(self.optimizer_name, self.flat.groups[group], self.is_compiled)
