"""Reading a trained encoder out of a checkpoint: one of ours, from either stage, or one of k2SSL's."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zipcore.checkpoint import FORMAT_VERSION, find_checkpoint, verify_checksums
from zipcore.errors import UserError
from zipcore.files import check_version
from zipcore.zipformer import k2ssl
from zipcore.zipformer.config import EncoderConfig
from zipcore.zipformer.model import SpeechEncoder

_ENCODER = "encoder."
_REMEDY = "Give a .pt file that pretraining or fine-tuning wrote, here or in k2SSL"
# What torch's reader, or the search for sizes, raises on a file of another kind.
_MISREADINGS = (pickle.UnpicklingError, RuntimeError, ValueError, TypeError, LookupError, EOFError, ArithmeticError)


@dataclass(frozen=True)
class SavedEncoder:
    config: EncoderConfig
    state: dict[str, Tensor]  # Under SpeechEncoder's names.
    checkpoint: dict[str, Any] | None  # The whole file, if it is one of ours.
    path: Path
    head_state: dict[str, Tensor]  # Every other tensor of the model, such as final_proj.weight.


def read_encoder(path: Path | str) -> SavedEncoder:
    path = find_checkpoint(Path(path))
    verify_checksums(path)
    try:
        content = _load_data_only(path)
        saved = _read_ours(content, path) if "format_version" in content else _read_k2ssl(content, path)
    except _MISREADINGS as error:
        raise UserError(f"{path} is not a checkpoint of zipssl or k2SSL", _REMEDY) from error
    _check_shapes(saved)
    return saved


def load_speech_encoder(path: Path | str) -> SpeechEncoder:
    saved = read_encoder(path)
    encoder = SpeechEncoder(saved.config)
    encoder.load_state_dict(saved.state)
    return encoder.eval()


def load_weights(module: nn.Module, state: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
    """Copy in each tensor whose name and shape fit. Return the module's names that were loaded, and the others."""
    own = module.state_dict()
    fitting = {name: state[name] for name in own if name in state and state[name].shape == own[name].shape}
    module.load_state_dict(fitting, strict=False)
    return list(fitting), [name for name in own if name not in fitting]


def _read_ours(content: dict[str, Any], path: Path) -> SavedEncoder:
    check_version(content["format_version"], FORMAT_VERSION, path)
    tensors = _tensors(content["model"])
    state = {key.removeprefix(_ENCODER): tensor for key, tensor in tensors.items() if key.startswith(_ENCODER)}
    heads = {key: tensor for key, tensor in tensors.items() if not key.startswith(_ENCODER)}
    return SavedEncoder(EncoderConfig.from_dict(content["encoder"]), state, content, path, heads)


def _read_k2ssl(content: dict[str, Any], path: Path) -> SavedEncoder:
    tensors = _tensors(content.get("model", content))
    parts = k2ssl.split_state({key.removeprefix("module."): tensor for key, tensor in tensors.items()})
    if parts is None:
        raise UserError(f"{path} holds no zipssl or k2SSL encoder", _REMEDY)
    state, heads = parts
    return SavedEncoder(k2ssl.infer_config(state, content), state, None, path, heads)


def _tensors(state: Any) -> dict[str, Tensor]:
    return {key: value for key, value in dict(state).items() if isinstance(key, str) and isinstance(value, Tensor)}


def _check_shapes(saved: SavedEncoder) -> None:
    # On the meta device, the arithmetic of other first weights would import torch._dynamo, which takes seconds.
    config = replace(saved.config, first_weights="published")
    with torch.device("meta"):
        wanted = {name: tensor.shape for name, tensor in SpeechEncoder(config).state_dict().items()}
    found = {name: tensor.shape for name, tensor in saved.state.items()}
    faults = sorted({name for name, _ in wanted.items() ^ found.items()})
    if faults:
        raise UserError(
            f"{saved.path} does not hold a whole encoder: {len(faults)} of its tensors, such as {faults[0]}, "
            "are missing, unknown or of another shape",
            _REMEDY,
        )


class _Ignored:
    """Stands in for any class or function that a file names, so that none is imported or called."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _AnyDict:
    """The same for a kind of dictionary, which the reader goes on to fill."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _load_data_only(path: Path) -> dict[str, Any]:
    """icefall saves paths and other objects beside the weights, which torch's safe reader would refuse."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [(_AnyDict if name.lower().endswith("dict") else _Ignored, name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        return dict(torch.load(path, map_location="cpu", weights_only=True))
