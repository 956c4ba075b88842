"""The checkpoint: its content, and the one writer and reader of its file.

The file is a `.pt` of plain data and tensors, written atomically, whose zip checksums are verified on every load.
A model that was exported for publishing is a folder; see `zipssl.published`.
"""

import pickle
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from zipssl import hub, published
from zipssl.config import from_dict
from zipssl.errors import UserError
from zipssl.files import Json, atomic_write, check_version
from zipssl.messages import say
from zipssl.migrations import checkpoint_from_version_1

FORMAT_VERSION = 2
# What torch's reader, or code that expects certain keys, raises on a file of another kind.
FORMAT_ERRORS = (pickle.UnpicklingError, RuntimeError, ValueError, TypeError, LookupError, EOFError, ArithmeticError)
_STAGE_DIRS = (Path("exp/finetune"), Path("exp/pretrain"))
_REMEDY = "Give a .pt file that pretraining or fine-tuning wrote, such as exp/pretrain/pretrain.pt"
_GRAPH_REMEDY = "Give the weights that it was exported from, which icefall calls pretrained.pt"
_LFS_POINTER = b"version https://git-lfs"
_announced: set[Path] = set()


@dataclass(frozen=True)
class RunIdentity:
    """What a resume must not change."""

    flags: Mapping[str, Json]  # by the name of the setting
    data: Mapping[str, Json]  # counts and checksums of the cuts, labels and tokens
    init_checksum: str | None = None  # the start of the SHA-256 of --init's file


@dataclass(frozen=True)
class ResumeState:
    """What a resume needs besides the weights."""

    identity: RunIdentity
    progress: Mapping[str, object]  # a `zipssl.train.progress.Progress`
    preset: Mapping[str, object]  # the defaults that the run started with
    optimizer: str
    optimizer_states: Mapping[str, Mapping[str, object]]  # by parameter group
    average: Tensor  # the running average of the flat weights


@dataclass(frozen=True)
class Checkpoint:
    stage: str
    model: dict[str, Tensor]
    encoder: Mapping[str, object]  # an `EncoderConfig` with its family; see `zipssl.models.registry`
    task: Mapping[str, object]  # the stage's record, such as the tokenizer or the codebook's hash
    update: int = 0
    settings: Mapping[str, Json] = field(default_factory=dict)
    training: ResumeState | None = None  # only in a run's periodic checkpoints
    result: Mapping[str, object] | None = None  # only in its final one


def find_checkpoint(name: Path, excluded_dir: Path | None = None) -> Path:
    return locate_checkpoint(name, excluded_dir)[1]


def locate_checkpoint(name: Path, excluded_dir: Path | None = None) -> tuple[Path, Path]:
    """The file's full name, and where it is on this machine. They differ only for a file on the hub."""
    if not hub.is_hub(name):
        return (path := _find_local(name, excluded_dir)), path
    if hub.is_folder(name):
        name /= published.WEIGHTS_NAME
    path = hub.fetch(name)
    if name.suffix == published.SUFFIX:
        for companion in (published.CONFIG_NAME, published.SUBWORDS_NAME):
            hub.find(hub.pinned(name, path).with_name(companion))
    return name, path


def _find_local(name: Path, excluded_dir: Path | None) -> Path:
    """A bare name that is not in the working directory is looked for in the stages' default folders."""
    if (name / published.WEIGHTS_NAME).is_file():
        return name / published.WEIGHTS_NAME
    folders = [folder for folder in _STAGE_DIRS if not excluded_dir or folder.resolve() != excluded_dir.resolve()]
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


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    content = {"format_version": FORMAT_VERSION} | {k: v for k, v in vars(checkpoint).items() if v is not None}
    if training := checkpoint.training:  # `dataclasses.asdict` would copy every tensor
        content["training"] = vars(training) | {"identity": vars(training.identity)}
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # After a failed write, torch raises an error about its file position. The OSError has the real cause.
            if isinstance(error.__context__, OSError):
                raise OSError(error.__context__.errno, error.__context__.strerror, str(path)) from None
            raise


def load_checkpoint(path: Path) -> Checkpoint:
    path = find_checkpoint(path)
    checkpoint = read_checkpoint_file(path)
    if not isinstance(checkpoint, Checkpoint):
        raise UserError(f"{path} is not a zipssl checkpoint", _REMEDY)
    return checkpoint


def read_checkpoint_file(path: Path) -> Checkpoint | dict[str, object]:
    """One of ours, of any format version, or else the plain data in another toolkit's file. No code is run."""
    _refuse_other_kinds(path)
    try:
        content = published.read_published(path) if path.suffix == published.SUFFIX else _read_archive(path)
        if "format_version" not in content:
            return content
        check_version(version := content.pop("format_version"), FORMAT_VERSION, path)
        if version == 1:
            content = checkpoint_from_version_1(content)
        known = content.keys() & Checkpoint.__dataclass_fields__  # ignore keys that a user has added
        return from_dict(Checkpoint, {name: content[name] for name in known} | {"model": tensors_of(content["model"])})
    except FORMAT_ERRORS as error:
        raise UserError(f"{path} is not a checkpoint of zipssl, k2SSL or icefall", _REMEDY) from error


def tensors_of(state: object) -> dict[str, Tensor]:
    if not isinstance(state, Mapping):
        raise TypeError("the weights are not a dictionary")
    return {key: value for key, value in state.items() if isinstance(key, str) and isinstance(value, Tensor)}


def _refuse_other_kinds(path: Path) -> None:
    """Files that are published beside checkpoints, or that stand in for them."""
    with open(path, "rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(f"{path} is only Git LFS's pointer to a file", "Run `git lfs pull`, or give its hf:// name")
    if path.suffix == ".onnx":
        raise UserError(f"{path} is an ONNX graph, not a checkpoint", _GRAPH_REMEDY)


def _read_archive(path: Path) -> dict[str, object]:
    _verify_checksums(path)
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise UserError(f"{path} is a TorchScript program, not a checkpoint", _GRAPH_REMEDY)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # icefall saves paths and other objects beside the weights, which `weights_only` would refuse.
    stand_ins = [(_DictStandIn if name.lower().endswith("dict") else _StandIn, name) for name in names]
    with torch.serialization.safe_globals([*stand_ins]):
        return dict(torch.load(path, map_location="cpu", weights_only=True))


def _verify_checksums(path: Path) -> None:
    """A `.pt` is a zip archive with a CRC-32 for every member, which `torch.load` does not check."""
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise UserError(f"{path} is not a checkpoint", _REMEDY)
    try:
        with zipfile.ZipFile(path) as archive:
            # No checksum covers a member's folder flag, and with it set torch gives uninitialised memory.
            has_folder_flag = any(info.external_attr & 0x10 and info.file_size for info in archive.infolist())
            is_intact = archive.testzip() is None and not has_folder_flag
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError, OSError):
        is_intact = False
    if not is_intact:
        raise UserError(
            f"{path} is damaged: it is cut short or fails its checksum", "Copy it again, or use an earlier checkpoint"
        )


class _StandIn:
    """Replaces any class or function that a file names, so that none is imported or called."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _DictStandIn:
    """Replaces a kind of dictionary with one that torch's reader may fill."""

    def __new__(cls, *_: object) -> OrderedDict[object, object]:  # type: ignore[misc]
        return OrderedDict()
