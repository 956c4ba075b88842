"""What the training loop asks of an objective. Pretraining, fine-tuning and a user's `Task` each implement it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from zipssl.checkpoint import Checkpoint
from zipssl.config import from_dict
from zipssl.data.dataset import Dataset, Split
from zipssl.files import Json
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import EncoderModel
from zipssl.models.frontends.base import EncoderOutput
from zipssl.models.init import init_from_checkpoint
from zipssl.models.presets import choose_encoder
from zipssl.models.pretrained import read_encoder
from zipssl.models.registry import config_from_dict
from zipssl.models.regularisers import Regularisation
from zipssl.train.presets import Preset
from zipssl.train.schedule import ScheduleDefaults
from zipssl.train.settings import StageSettings

PresetT = TypeVar("PresetT", bound=Preset)
_SETTLED_CLOCK = 100_000.0  # past the end of every schedule


@dataclass(frozen=True)
class StepContext:
    """What the schedules say at this update. The defaults are those of validation."""

    regularisation: Regularisation | None = None
    loss_warmup: float = 1.0
    freeze_encoder: bool = False


class LoopTask(ABC):
    frame_name: ClassVar[str]  # what the sum "frames" counts
    sum_names: tuple[str, ...]  # the keys of `losses`, with "loss" and "frames" among them
    frames_per_s: float
    encoder_config: EncoderConfig
    preset: Preset
    defaults: ScheduleDefaults
    datasets: Mapping[Split, Dataset]
    record: Mapping[str, object]  # stored in checkpoints under "task"
    # A resume must not change these. The encoder's settings are added to the flags.
    identity_flags: Mapping[str, Json]
    identity_data: Mapping[str, Json]
    chosen_flags: Mapping[str, Json] = {}  # what flags that were left open became, to be saved in their place

    def __init__(self, settings: StageSettings, resumed: Checkpoint | None) -> None:
        init = settings.training.init
        self.init = read_encoder(init, settings.encoder.num_heads) if init and not resumed else None
        self.is_pretrained = bool(resumed.training.identity.init_checksum if resumed and resumed.training else init)
        self.notes: list[str] = []  # what was chosen or dropped, which the plan prints

    @property
    def first_clock(self) -> float:
        """Where the regularisers' schedules start. Their first stretch would undo much of a finished recogniser."""
        return _SETTLED_CLOCK if self.is_pretrained and self.encoder_config.frontend == "conv2d" else 0.0

    @abstractmethod
    def build_model(self) -> EncoderModel: ...

    @abstractmethod
    def losses(self, model: EncoderModel, tensors: Mapping[str, Tensor], step: StepContext) -> dict[str, Tensor]:
        """Sums over the micro-batch, in fp32 and on the device. "loss" is backpropagated."""

    @abstractmethod
    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        """What to log besides the mean loss."""

    @abstractmethod
    def loss_over_guessing(self, sums: Mapping[str, float]) -> float:
        """1 for a model that ignores the audio, 0 for a perfect one."""

    def can_reuse_heads(self, record: Mapping[str, object]) -> bool:
        """Whether the heads of a checkpoint with this record predict the same classes."""
        return record == self.record

    def choose_model(
        self, settings: StageSettings, resumed: Checkpoint | None, corpus_s: float, presets: Mapping[str, PresetT]
    ) -> tuple[EncoderConfig, PresetT]:
        """A resume keeps the preset that it started with, even if a later release has changed the defaults."""
        saved = config_from_dict(resumed.encoder) if resumed else self.init.config if self.init else None
        config, size, note = choose_encoder(settings.encoder, settings.training.model, corpus_s, saved, bool(resumed))
        self.notes.append(note)
        kept = resumed.training.preset if resumed and resumed.training else {}
        return config, from_dict(type(presets[size]), vars(presets[size]) | dict(kept))

    def initialise(self, model: EncoderModel) -> None:
        """Give the model of a new run the weights of `--init`, or else its input normalisation."""
        init, self.init = self.init, None
        if init:
            init_from_checkpoint(model, init, bool(init.checkpoint and self.can_reuse_heads(init.checkpoint.task)))
        elif len(frames := self.datasets["train"].sample_fbank()):
            model.encoder.frontend.fit(torch.from_numpy(frames))

    def encode(self, model: EncoderModel, tensors: Mapping[str, Tensor], step: StepContext) -> EncoderOutput:
        is_learning = torch.is_grad_enabled() and not step.freeze_encoder
        with torch.set_grad_enabled(is_learning):
            return model.encoder.with_chunking(model.encoder.valid_chunking)(
                self.datasets["train"].make_inputs(tensors),
                tensors["input_lengths"],
                frame_mask=tensors["frame_mask"],
                channel_mask=tensors.get("channel_mask"),
                regularisation=step.regularisation,
            )
