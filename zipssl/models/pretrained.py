"""A trained encoder out of a checkpoint: one of ours, from any task, or one of k2SSL's or icefall's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import torch
from torch import Tensor

from zipssl import hub
from zipssl.checkpoint import FORMAT_ERRORS, Checkpoint, locate_checkpoint, read_checkpoint_file, tensors_of
from zipssl.errors import UserError
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import Encoder
from zipssl.models.registry import build_encoder, config_from_dict
from zipssl.models.zipformer import icefall, k2ssl

T = TypeVar("T")
_ENCODER = "encoder."
_REMEDY = "Give a .pt file that pretraining or fine-tuning wrote, here, in k2SSL or in icefall's `zipformer` recipe"


@dataclass(frozen=True)
class SavedEncoder:
    path: Path
    source: Path  # the same, unless `path` is a copy from the hub
    config: EncoderConfig
    state: dict[str, Tensor]  # under the Encoder's own names
    head_state: dict[str, Tensor]  # every other tensor of the model, such as final_proj.weight
    checkpoint: Checkpoint | None  # None for another toolkit's
    toolkit: Literal["zipssl", "k2ssl", "icefall"] = "zipssl"
    flags: Mapping[str, object] = field(default_factory=dict)  # those that the other toolkit saved

    @property
    def name(self) -> str:
        return hub.address(self.source)

    def build(self) -> Encoder:
        encoder = build_encoder(self.config)
        encoder.load_state_dict(self.state)
        return encoder.eval()


def read_encoder(name: Path | str, num_heads: tuple[int, ...] | None = None) -> SavedEncoder:
    """`num_heads` is for another toolkit's file, whose shapes do not show it."""
    source, path = locate_checkpoint(Path(name))
    content = read_checkpoint_file(path)
    if isinstance(content, Checkpoint):
        return _checked(_from_ours, content, path, source)
    return foreign_encoder(content | ({"num_heads": num_heads} if num_heads else {}), path, source)


def foreign_encoder(content: Mapping[str, object], path: Path, source: Path) -> SavedEncoder:
    """From the content of another toolkit's file."""
    saved = _checked(_from_foreign, content, path, source)
    if saved.toolkit == "icefall":
        saved.state["mask_emb"] = icefall.mask_embedding(saved.config, saved.state)
    return saved


def _checked(convert: Callable[[T, Path, Path], SavedEncoder], content: T, path: Path, source: Path) -> SavedEncoder:
    try:
        saved = convert(content, path, source)
    except FORMAT_ERRORS as error:
        raise UserError(f"{hub.address(source)} is not a checkpoint of zipssl, k2SSL or icefall", _REMEDY) from error
    _check_shapes(saved)
    return saved


def _from_ours(checkpoint: Checkpoint, path: Path, source: Path) -> SavedEncoder:
    tensors = checkpoint.model
    state = {key.removeprefix(_ENCODER): tensor for key, tensor in tensors.items() if key.startswith(_ENCODER)}
    heads = {key: tensor for key, tensor in tensors.items() if not key.startswith(_ENCODER)}
    return SavedEncoder(path, source, config_from_dict(checkpoint.encoder), state, heads, checkpoint)


def _from_foreign(content: Mapping[str, object], path: Path, source: Path) -> SavedEncoder:
    tensors = {key.removeprefix("module."): each for key, each in tensors_of(content.get("model", content)).items()}
    flags = {name: value for name, value in content.items() if isinstance(value, str | int | float | tuple | list)}
    name = hub.address(source)
    if parts := k2ssl.split_state(tensors):
        return SavedEncoder(path, source, k2ssl.infer_config(parts[0], flags), *parts, None, "k2ssl", flags)
    if parts := icefall.split_state(tensors, name):
        return SavedEncoder(path, source, icefall.infer_config(parts[0], flags, name), *parts, None, "icefall", flags)
    raise UserError(f"{name} holds no encoder of zipssl, k2SSL or icefall", _REMEDY)


def _check_shapes(saved: SavedEncoder) -> None:
    with torch.device("meta"):
        wanted = {name: tensor.shape for name, tensor in build_encoder(saved.config).state_dict().items()}
    found = {name: tensor.shape for name, tensor in saved.state.items()}
    if faults := sorted({name for name, _ in wanted.items() ^ found.items()}):
        others = f" (and {len(faults) - 1} more)" * (len(faults) > 1)
        raise UserError(
            f"{saved.name} does not hold a whole encoder: {faults[0]} is missing, unknown or of another shape{others}",
            _REMEDY,
        )
