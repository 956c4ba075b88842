"""The checkpoint file: plain data and tensors in one `.pt`, written atomically and checksummed."""

import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from zipcore.errors import UserError
from zipcore.files import atomic_write, check_version
from zipcore.messages import say

FORMAT_VERSION = 1
_STAGE_DIRS = (Path("exp/finetune"), Path("exp/pretrain"))
_REMEDY = "Give a .pt file that pretraining or fine-tuning wrote, such as exp/pretrain/pretrain.pt"
_announced: set[Path] = set()


def find_checkpoint(name: Path, passing_over: Path | None = None) -> Path:
    """A bare name that is not in the working directory is looked for in the stages' default folders."""
    folders = [folder for folder in _STAGE_DIRS if not passing_over or folder.resolve() != passing_over.resolve()]
    candidates = [name, *(folder / name for folder in folders if len(name.parts) == 1)]
    for path in candidates:
        if path.is_file():
            if path != name and name not in _announced:
                _announced.add(name)
                say(f"{name} is taken from {path.parent}")
            return path
    if name.is_dir():
        raise UserError(f"{name} is a folder, not a checkpoint", _REMEDY)
    raise UserError(f"there is no checkpoint at {' or '.join(map(str, candidates))}", _REMEDY)


def save_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **content}, file)
        except RuntimeError as error:
            # torch's writer trips over its own position after a failed write, which hides the real cause.
            if isinstance(error.__context__, OSError):
                raise OSError(error.__context__.errno, error.__context__.strerror, str(path)) from None
            raise


def load_checkpoint(path: Path) -> dict[str, Any]:
    path = find_checkpoint(path)
    verify_checksums(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, KeyError, EOFError) as error:
        raise UserError(f"{path} is not a zipssl checkpoint", _REMEDY) from error
    if not isinstance(content, dict) or not {"format_version", "model"} <= content.keys():
        raise UserError(f"{path} is not a zipssl checkpoint", _REMEDY)
    check_version(content["format_version"], FORMAT_VERSION, path)
    return content


def verify_checksums(path: Path) -> None:
    """A `.pt` is a zip archive with a CRC-32 for every member, which `torch.load` does not check."""
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise UserError(f"{path} is not a checkpoint", _REMEDY)
    try:
        with zipfile.ZipFile(path) as archive:
            whole = archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError, OSError):
        whole = False
    if not whole:
        raise UserError(
            f"{path} is damaged: it is cut short or fails its checksum", "Copy it again, or use an earlier checkpoint"
        )
