"""Telling what kind of model a `--teacher` names, and identifying it."""

import hashlib
import re
from pathlib import Path

from torch import nn

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")


def is_transformers_model(name: str) -> bool:
    """A folder that transformers saved, or OWNER/REPO. Anything else is a checkpoint."""
    path = Path(name).expanduser()
    if path.exists():
        return (path / "config.json").is_file() and any((path / each).is_file() for each in _PROCESSOR_FILES)
    return bool(_HUB_NAME.fullmatch(name)) and path.suffix not in _CHECKPOINT_SUFFIXES


def weights_checksum(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
