"""A trained encoder out of a checkpoint: one of ours, from any task, or one of k2SSL's."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from zipssl.checkpoint import FORMAT_ERRORS, Checkpoint, find_checkpoint, read_checkpoint_file, tensors_of
from zipssl.errors import UserError
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import Encoder
from zipssl.models.registry import build_encoder, config_from_dict
from zipssl.models.zipformer import k2ssl

_ENCODER = "encoder."
_REMEDY = "Give a .pt file that pretraining or fine-tuning wrote, here or in k2SSL"


@dataclass(frozen=True)
class SavedEncoder:
    path: Path
    config: EncoderConfig
    state: dict[str, Tensor]  # under the Encoder's own names
    head_state: dict[str, Tensor]  # every other tensor of the model, such as final_proj.weight
    checkpoint: Checkpoint | None  # None for k2SSL's

    def build(self) -> Encoder:
        encoder = build_encoder(self.config)
        encoder.load_state_dict(self.state)
        return encoder.eval()


def read_encoder(path: Path | str) -> SavedEncoder:
    path = find_checkpoint(Path(path))
    content = read_checkpoint_file(path)
    try:
        saved = _from_ours(content, path) if isinstance(content, Checkpoint) else _from_k2ssl(content, path)
    except FORMAT_ERRORS as error:
        raise UserError(f"{path} is not a checkpoint of zipssl or k2SSL", _REMEDY) from error
    _check_shapes(saved)
    return saved


def _from_ours(checkpoint: Checkpoint, path: Path) -> SavedEncoder:
    tensors = checkpoint.model
    state = {key.removeprefix(_ENCODER): tensor for key, tensor in tensors.items() if key.startswith(_ENCODER)}
    heads = {key: tensor for key, tensor in tensors.items() if not key.startswith(_ENCODER)}
    return SavedEncoder(path, config_from_dict(checkpoint.encoder), state, heads, checkpoint)


def _from_k2ssl(content: dict[str, object], path: Path) -> SavedEncoder:
    tensors = tensors_of(content.get("model", content))
    parts = k2ssl.split_state({key.removeprefix("module."): tensor for key, tensor in tensors.items()})
    if parts is None:
        raise UserError(f"{path} holds no zipssl or k2SSL encoder", _REMEDY)
    return SavedEncoder(path, k2ssl.infer_config(parts[0], content), *parts, None)


def _check_shapes(saved: SavedEncoder) -> None:
    with torch.device("meta"):
        wanted = {name: tensor.shape for name, tensor in build_encoder(saved.config).state_dict().items()}
    found = {name: tensor.shape for name, tensor in saved.state.items()}
    if faults := sorted({name for name, _ in wanted.items() ^ found.items()}):
        others = f" (and {len(faults) - 1} more)" * (len(faults) > 1)
        raise UserError(
            f"{saved.path} does not hold a whole encoder: {faults[0]} is missing, unknown or of another shape{others}",
            _REMEDY,
        )
