"""The model to diagnose, rebuilt from its checkpoint alone."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from zipssl.asr.model import AsrModel
from zipssl.asr.record import AsrRecord
from zipssl.config import unflatten
from zipssl.errors import UserError
from zipssl.models.encoder import EncoderModel
from zipssl.models.init import load_matching_weights
from zipssl.models.pretrained import SavedEncoder, read_encoder
from zipssl.pretrain.model import PretrainModel
from zipssl.pretrain.settings import PretrainSettings
from zipssl.tools.diagnose.groups import tensors_by_module

_DEFAULT_NUM_CLASSES = 500
_LOSS_FLAGS = ("logit_temp", "loss_weights")


class InspectedModel:
    """The head of a user's own task is defined in their code. Its tensors are in `weights`, but not in `model`."""

    def __init__(self, path: Path) -> None:
        saved = read_encoder(path)
        self.path, self.config = saved.path, saved.config
        self.header = header = saved.checkpoint and replace(saved.checkpoint, model={}, training=None)  # or None
        self.stage, self.update = header.stage if header else saved.toolkit, header.update if header else None
        self.is_user_task = header is not None and header.stage not in ("pretrain", "finetune")
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                self.model, self.num_outputs = _build_model(saved, self.stage)
        except (KeyError, TypeError, ValueError) as error:
            raise _incomplete(saved.path, f"its settings are missing or invalid ({error})") from error
        self.initial_weights = {name: tensor.clone() for name, tensor in self.model.eval().state_dict().items()}
        weights = {f"encoder.{name}": tensor for name, tensor in saved.state.items()} | saved.head_state
        names, missing = load_matching_weights(self.model, weights)
        if self.is_user_task:
            names += saved.head_state
        elif missing and header:
            raise _incomplete(saved.path, f"{missing[0]} is missing or of another shape")
        for tensor in self.model.state_dict().values():
            tensor.nan_to_num_(0.0, 0.0, 0.0)  # so that the other modules can still be measured
        self.weights = {name: weights[name].float() for name in names}  # as saved, with any NaN
        self.modules, buffers = tensors_by_module(names), dict(self.model.named_buffers())
        self.num_parameters = sum(weights[name].numel() for name in names if name not in buffers)
        # Two models with the same objective can run on the same batches.
        self.objective = (self.stage, self.config, self.num_outputs, header and header.task)


def _build_model(saved: SavedEncoder, stage: str) -> tuple[EncoderModel, int]:
    """With its number of classes or tokens. An encoder whose head is unknown gets a new classifier, to have a loss."""
    if saved.checkpoint and stage == "finetune":
        record = AsrRecord.from_dict(saved.checkpoint.task)
        heads, count = replace(record.heads, transducer_backend="torch"), record.tokenizer.vocab_size
        return AsrModel(saved.config, heads, count), count
    if saved.checkpoint and stage == "pretrain":
        flags = {name: value for name, value in saved.checkpoint.settings.items() if name in _LOSS_FLAGS}
        settings, count = unflatten(PretrainSettings, flags), cast(int, saved.checkpoint.task["num_classes"])
        return PretrainModel(saved.config, count, settings.logit_temp, settings.loss_weights), count
    count = len(saved.head_state.get("final_proj.bias", ())) or _DEFAULT_NUM_CLASSES
    return PretrainModel(saved.config, count), count


def _incomplete(path: Path, detail: str) -> UserError:
    remedy = "Give the file as training wrote it, to the version of zipssl that wrote it"
    return UserError(f"{path} does not hold the model that it describes: {detail}", remedy)
