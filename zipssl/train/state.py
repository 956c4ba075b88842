"""All that a run changes: the weights and their running average, the optimisers, the loss scale and the clock."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from zipssl.checkpoint import Checkpoint
from zipssl.models.encoder import EncoderModel
from zipssl.optim.build import Optimizer, build_optimizer
from zipssl.optim.flat import FlatParameters
from zipssl.train.progress import Progress

# The n-th snapshot weighs about n^8, which centres the average on the last tenth of a run of any length.
_AVERAGE_POWER = 8


class TrainState:
    """`tail_size` counts the numbers that are all-reduced with the gradients. `is_trained` is for a run with --init."""

    def __init__(
        self,
        model: EncoderModel,
        progress: Progress,
        tail_size: int,
        is_compiled: bool = False,
        dtype: torch.dtype = torch.float32,
        is_trained: bool = False,
    ) -> None:
        self.model, self.progress, self.is_compiled, self._dtype = model, progress, is_compiled, dtype
        groups: dict[str, list[tuple[str, nn.Parameter]]] = {"encoder": [], "head": []}
        for name, weight in model.named_parameters():
            groups["encoder" if name.startswith("encoder.") else "head"].append((name, weight))
        self.flat = FlatParameters(groups, tail_size)
        self.average = torch.zeros_like(self.flat.values)
        self._optimizers = {name: self._new_optimizer(name, takes_over=is_trained) for name in groups}

    @property
    def lr(self) -> float:
        return self.progress.schedule.lr(self.progress.position.audio_s)

    def grad_norms(self) -> Tensor:
        """The head's and the encoder's. They stay on the device, for the caller to read with its other numbers."""
        return torch.stack([self._optimizers[name].grad_norm() for name in ("head", "encoder")])

    def step(self, head_lr: float, encoder_lr: float | None, grad_norms: Sequence[float]) -> None:
        """With no rate the encoder is frozen, and its optimiser does not count the step."""
        self._optimizers["head"].step(head_lr, grad_norms[0])
        if encoder_lr is not None:
            self._optimizers["encoder"].step(encoder_lr, grad_norms[1])

    def add_to_average(self) -> None:
        self.average.lerp_(self.flat.values, (_AVERAGE_POWER + 1) / (self.progress.num_averaged + _AVERAGE_POWER + 1))
        self.progress.num_averaged += 1

    def take_average(self) -> None:
        self.flat.values.copy_(self.average)

    def optimizer_states(self) -> dict[str, Mapping[str, object]]:
        return {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}

    def restore_tensors(self, checkpoint: Checkpoint) -> None:
        """An optimiser other than the checkpoint's starts afresh."""
        assert checkpoint.training
        self.model.load_state_dict(checkpoint.model)
        self.average.copy_(checkpoint.training.average)
        is_same = checkpoint.training.optimizer == self.progress.schedule.optimizer
        self._rebuild_optimizers(checkpoint.training.optimizer_states if is_same else {})

    def take_plain_path(self) -> None:
        self.model.encoder.take_plain_path()
        self.is_compiled = False
        self._rebuild_optimizers(self.optimizer_states())

    def _rebuild_optimizers(self, states: Mapping[str, Mapping[str, object]]) -> None:
        for name in self._optimizers:
            self._optimizers[name] = self._new_optimizer(name, takes_over=not states)
            if states:
                self._optimizers[name].load_state_dict(states[name])

    def _new_optimizer(self, group: str, takes_over: bool) -> Optimizer:
        name = self.progress.schedule.optimizer
        return build_optimizer(name, self.flat.groups[group], self.is_compiled, self._dtype, takes_over)
