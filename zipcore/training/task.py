"""What pretraining and fine-tuning each give the one training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from numpy.typing import NDArray
from torch import Tensor, nn

from zipcore.collation import collate
from zipcore.training.order import Integers, Items
from zipcore.training.planner import Draws
from zipcore.training.schedule import Recipe
from zipcore.zipformer.config import EncoderConfig
from zipcore.zipformer.regularisers import Regularisation

Split = Literal["train", "dev"]


@dataclass(frozen=True)
class Batch:
    arrays: dict[str, NDArray[Any]]  # empty if every cut was skipped
    cut_ids: list[str]
    skipped: dict[str, str] = field(default_factory=dict)  # cut id -> reason

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        return cls(
            collate([batch.arrays for batch in batches]),
            [cut_id for batch in batches for cut_id in batch.cut_ids],
            {cut_id: reason for batch in batches for cut_id, reason in batch.skipped.items()},
        )


@dataclass(frozen=True)
class Step:
    """Where the run stands. The defaults are those of validation."""

    regularisation: Regularisation | None = None
    loss_warmup: float = 1.0
    hold_encoder: bool = False


class Task(Protocol):
    stage: str
    encoder_config: EncoderConfig
    preset: Any  # a dataclass of the defaults for this size of model, which a resume keeps
    recipe: Recipe
    notes: list[str]  # what was chosen or dropped, for the account
    sum_names: tuple[str, ...]  # the keys of `losses`, "loss" and "frames" among them
    frame_name: str  # what "frames" counts
    frames_per_s: float  # how many of them a second of audio gives
    identity: dict[str, Any]  # plain values, named for the user, that a resume must not change
    record: dict[str, Any]  # stored in checkpoints under "task"

    def items(self, split: Split) -> Items: ...

    def heaviest_items(self) -> list[Integers]:
        """A few sets of training items. A micro-batch filled from one of them needs as much memory as any."""

    def build_model(self) -> nn.Module:
        """A model with its SpeechEncoder under `.encoder`."""

    def initialise(self, model: nn.Module) -> None:
        """Give the model of a new run its first weights or input statistics."""

    def load(self, split: Split, draws: Draws) -> Batch:
        """Runs in loader processes, on numpy alone. Each row depends only on its own draw."""

    def join(self, batches: Sequence[Batch]) -> Batch:
        """One batch of all their rows, so that several loaders can share a large micro-batch."""

    def losses(self, model: nn.Module, tensors: Mapping[str, Tensor], step: Step) -> dict[str, Tensor]:
        """Sums over the micro-batch, in fp32 and on the device. "loss" is backpropagated."""

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        """What to log besides the loss per frame."""

    def loss_over_guessing(self, sums: Mapping[str, float]) -> float:
        """1 for a model that ignores the audio, 0 for a perfect one."""
