"""A checkpoint as a folder that can be published: its weights in safetensors, and the rest in config.json."""

import base64
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from zipssl.errors import UserError
from zipssl.files import write_json
from zipssl.hub import import_library

SUFFIX = ".safetensors"
WEIGHTS_NAME, CONFIG_NAME, SUBWORDS_NAME, CARD_NAME = f"model{SUFFIX}", "config.json", "bpe.model", "README.md"
_LIBRARY = {"library_name": "zipssl"}
_REMEDY = "Copy or download the whole folder again"


def write_published(folder: Path, weights: Mapping[str, Tensor], header: Mapping[str, object], card: str) -> None:
    """`header` holds the checkpoint's other keys."""
    tensors = {name: tensor.detach().clone().contiguous() for name, tensor in weights.items()}  # unshared
    files = {WEIGHTS_NAME: import_library("safetensors.torch").save(tensors), CARD_NAME: card.encode()}
    match header:
        case {"task": {"tokenizer": {"sentencepiece": str(model)}, **task}}:
            files[SUBWORDS_NAME] = base64.b64decode(model)
            header = {**header, "task": task | {"tokenizer": {"file": SUBWORDS_NAME}}}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    write_json(folder / CONFIG_NAME, {**_LIBRARY, **header, "sha256": {name: _sha256(folder / name) for name in files}})


def read_published(path: Path) -> dict[str, object]:
    """What a `.pt` of this model would hold. Another toolkit's file gives only its "model"."""
    safetensors = import_library("safetensors")
    config = _read_config(path.parent)
    if config:
        _verify(path, config, WEIGHTS_NAME)
    try:
        weights = import_library("safetensors.torch").load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged, or is not a safetensors file ({error})", _REMEDY) from error
    if not config and "encoder.mask_emb" in weights and any(name.startswith("encoder.frontend.") for name in weights):
        raise UserError(f"{path} needs the {CONFIG_NAME} that was exported with it, beside it", _REMEDY)
    match config:
        case {"task": {"tokenizer": {"file": _}, **task}}:
            _verify(subwords := path.with_name(SUBWORDS_NAME), config, SUBWORDS_NAME)
            config["task"] = task | {"tokenizer": {"sentencepiece": base64.b64encode(subwords.read_bytes()).decode()}}
    return config | {"model": weights}


def foreign_files(folder: Path) -> list[str]:
    """The files that publishing here would replace, and that are not as an earlier export wrote them."""
    config = _read_config(folder)
    names = [WEIGHTS_NAME, SUBWORDS_NAME, CARD_NAME, *[CONFIG_NAME] * (not config)]
    return [name for name in names if (folder / name).exists() and not _is_intact(folder / name, config, name)]


def _read_config(folder: Path) -> dict[str, object]:
    """Empty unless it is ours."""
    try:
        config = json.loads((folder / CONFIG_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return config if isinstance(config, dict) and _LIBRARY.items() <= config.items() else {}


def _verify(path: Path, config: Mapping[str, object], name: str) -> None:
    if not _is_intact(path, config, name):
        raise UserError(f"{path} is missing, damaged, or not the file that {CONFIG_NAME} describes", _REMEDY)


def _is_intact(path: Path, config: Mapping[str, object], name: str) -> bool:
    checksums = config.get("sha256")
    return isinstance(checksums, dict) and path.is_file() and checksums.get(name) == _sha256(path)


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
