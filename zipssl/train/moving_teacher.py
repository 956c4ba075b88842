"""A second model whose weights trail those in training, as in momentum pseudo-labelling."""

import torch
from torch import Tensor

from zipssl.models.encoder import EncoderModel
from zipssl.optim.flat import FlatParameters
from zipssl.train.schedule import Schedule

_SHORTEST_HALF_LIFE_UPDATES = 500  # A teacher that follows closely can collapse along with its student.


class MovingTeacher:
    """`values` is laid out as the student's `flat.values`. `model` is a fresh one, on the same device."""

    def __init__(self, model: EncoderModel, student: EncoderModel, flat: FlatParameters) -> None:
        self.model, self._student, self._source = model.eval().requires_grad_(False), student, flat.values
        self.values = torch.zeros_like(flat.values)
        for own, other in zip(model.parameters(), student.parameters(), strict=True):
            start = other.storage_offset()
            own.data = self.values[start : start + own.numel()].view(own.shape)

    def start_from(self, values: Tensor) -> None:
        self.values.copy_(values)
        for own, other in zip(self.model.buffers(), self._student.buffers(), strict=True):
            own.copy_(other)

    def follow(self, schedule: Schedule) -> None:
        """Call this after each update. Half of the teacher survives an epoch."""
        half_life_updates = max(schedule.epoch_s / schedule.real_batch_s, _SHORTEST_HALF_LIFE_UPDATES)
        self.values.lerp_(self._source, 1 - 0.5 ** (1 / half_life_updates))
