"""The model under examination, rebuilt from its checkpoint alone."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zipssl.asr.model import AsrModel
from zipssl.asr.record import read_record
from zipssl.checkpoint import Checkpoint
from zipssl.errors import UserError
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import EncoderModel
from zipssl.models.init import load_matching_weights
from zipssl.models.pretrained import SavedEncoder, read_encoder
from zipssl.pretrain.model import PretrainModel
from zipssl.pretrain.settings import PretrainSettings
from zipssl.train.checkpointing import ExpDir

_STAND_IN_CLASSES = 500


@dataclass(frozen=True)
class Subject:
    path: Path
    header: Checkpoint | None  # the checkpoint less its tensors; None for one of k2SSL's
    config: EncoderConfig
    model: EncoderModel  # in fp32, with 0 for any weight that is not finite, so that the rest can be measured
    num_outputs: int  # classes or tokens
    weights: dict[str, Tensor]  # as saved
    fresh: dict[str, Tensor]  # those of a new model
    modules: dict[str, list[str]]  # the names of each module's own tensors, in the model's order

    @property
    def stage(self) -> str:
        return self.header.stage if self.header else "k2ssl"

    @property
    def update(self) -> int | None:
        return self.header.update if self.header else None

    @property
    def exp_dir(self) -> ExpDir:
        return ExpDir.containing(self.path, self.stage)

    def has_task_of(self, other: "Subject") -> bool:
        """Whether the same batches suit both."""
        tasks = [
            (each.stage, each.config, each.num_outputs, each.header and each.header.task) for each in (self, other)
        ]
        return tasks[0] == tasks[1]


def load_subject(path: Path) -> Subject:
    saved = read_encoder(path)
    weights = {f"encoder.{name}": tensor for name, tensor in saved.state.items()} | saved.head_state
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, num_outputs = _build_model(saved)
    except (KeyError, TypeError, ValueError) as error:
        raise _incomplete(saved.path, f"its description lacks or garbles {error}") from error
    fresh = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    loaded, missing = load_matching_weights(model, weights)
    if missing and saved.checkpoint:
        raise _incomplete(saved.path, f"{missing[0]} is missing or of another shape")
    for tensor in model.state_dict().values():
        tensor.nan_to_num_(0.0, 0.0, 0.0)
    header = saved.checkpoint and replace(saved.checkpoint, model={}, training=None)
    weights = {name: weights[name].float() for name in loaded}
    return Subject(saved.path, header, saved.config, model.eval(), num_outputs, weights, fresh, _modules(model, loaded))


def _build_model(saved: SavedEncoder) -> tuple[EncoderModel, int]:
    if saved.checkpoint is None:
        count = len(saved.head_state.get("final_proj.bias", ())) or _STAND_IN_CLASSES
        return PretrainModel(saved.config, count), count
    record: dict[str, Any] = dict(saved.checkpoint.task)
    if saved.checkpoint.stage == "finetune":
        heads, tokenizer, _ = read_record({**record, "heads": {**record["heads"], "transducer_backend": "torch"}})
        return AsrModel(saved.config, heads, tokenizer.vocab_size), tokenizer.vocab_size
    flags: dict[str, Any] = vars(PretrainSettings()) | dict(saved.checkpoint.settings)
    count = record["num_classes"]
    return PretrainModel(saved.config, count, flags["logit_temp"], flags["loss_weights"]), count


def _modules(model: nn.Module, tensor_names: list[str]) -> dict[str, list[str]]:
    """A tensor that sits beside submodules, such as encoder.mask_emb, counts as a module of its own."""
    modules: dict[str, list[str]] = {}
    for name in tensor_names:
        owner = name.rpartition(".")[0]
        is_leaf = not any(model.get_submodule(owner).children())
        modules.setdefault(owner if is_leaf else name, []).append(name)
    return modules


def _incomplete(path: Path, detail: str) -> UserError:
    return UserError(
        f"{path} does not hold the model that it describes: {detail}",
        "Give the file as training wrote it, to the version of zipssl that wrote it",
    )
