"""`zipssl.Task`, and what its methods are given."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from numpy.typing import ArrayLike
from torch import Tensor, nn

from zipssl.checkpoint import load_checkpoint
from zipssl.errors import UserError
from zipssl.models.registry import config_from_dict


class CutInfo(NamedTuple):
    id: str
    duration_s: float
    text: str | None
    speaker: str | None
    audio: str  # the path, as the manifest has it


class EncodedBatch(NamedTuple):
    """A micro-batch after the encoder, on the training device."""

    frames: Tensor  # (B, T, D), zero in padding
    lengths: Tensor  # (B,)
    targets: Tensor  # (B,) for numbers; (B, U), padded with 0, for sequences
    target_lengths: Tensor  # (B,), on the host
    frame_mask: Tensor  # bool (B, T): the frames that were hidden from the encoder


class Task(ABC):
    """A head and a loss. On several GPUs the task is pickled, so define its class at the top level of a module."""

    name: str = "task"  # the run is in exp/NAME by default, and ends with NAME.pt
    metrics: Sequence[str] = ()  # more keys of `losses`; each is divided by "count" and logged
    chance_loss: float  # the mean loss of a model that ignores the audio, which the divergence guard compares with

    def target(self, cut: CutInfo) -> ArrayLike | None:
        """A number or a sequence of numbers, the same at every call. None leaves the cut out."""
        return 0

    @abstractmethod
    def build_head(self, encoder_dim: int) -> nn.Module: ...

    @abstractmethod
    def losses(self, head: nn.Module, batch: EncodedBatch) -> Mapping[str, Tensor | float]:
        """Sums over the batch, never means: "loss", the "count" that it is a sum over, and each of `metrics`."""

    def load_head(self, checkpoint: str | os.PathLike[str]) -> nn.Module:
        """The trained head, on the CPU and in eval mode. `zipssl.load_encoder` gives the encoder of the same file."""
        saved = load_checkpoint(Path(checkpoint).expanduser())
        head = self.build_head(config_from_dict(saved.encoder).output_dim)
        try:
            head.load_state_dict({k.removeprefix("head."): v for k, v in saved.model.items() if k.startswith("head.")})
        except RuntimeError as error:
            cause = f"{checkpoint} does not hold this task's head ({' '.join(str(error).split())[:200]})"
            raise UserError(cause, f"Give the {self.name}.pt that `zipssl.train` wrote for it") from error
        return head.eval()
