"""Files on the Hugging Face hub, named hf://OWNER/REPO[@REVISION]/FILE.

Such a name travels as a `Path`, which drops one slash of the two. `address` puts it back.
"""

import importlib
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote

from zipssl.errors import UserError
from zipssl.messages import warn

_REPO_PARTS = 3  # the scheme, the owner and the repository
_REMEDY = "Check the name and the connection, and for a private or gated repository run `hf auth login`"


def import_library(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"this needs {module.partition('.')[0]}", "Run `pip install 'zipssl[hub]'`") from None


def is_hub(name: Path) -> bool:
    return name.parts[:1] == ("hf:",)


def address(name: Path) -> str:
    """The name as a user writes it, whether or not it is on the hub."""
    return "hf://" + "/".join(name.parts[1:]) if is_hub(name) else str(name)


def is_folder(name: Path) -> bool:
    """On the hub it is told by the name, so that the cache is enough. The end of `v1.0` is no file's suffix."""
    if not is_hub(name):
        return name.is_dir()
    return len(name.parts) == _REPO_PARTS or (len(name.parts) > _REPO_PARTS and not name.suffix[1:2].isalpha())


def folders_above(name: Path) -> list[Path]:
    """Nearest first, up to the top of the repository or of the disk."""
    if is_hub(name):
        return list(name.parents[: len(name.parts) - _REPO_PARTS])
    folder = name.parent.resolve() if ".." in name.parts else name.parent.absolute()  # `parents` cannot follow ".."
    return [folder, *folder.parents]


def fetch(name: Path) -> Path:
    """The file, in huggingface_hub's cache. Only what has changed is downloaded."""
    _check_name(name)
    huggingface_hub = import_library("huggingface_hub")
    repo, _, revision = name.parts[2].partition("@")
    repo_id, file = f"{name.parts[1]}/{repo}", "/".join(name.parts[_REPO_PARTS:])
    try:
        return Path(
            huggingface_hub.hf_hub_download(repo_id, file, revision=unquote(revision) or None, library_name="zipssl")
        )
    except Exception as error:  # The hub's errors and those of its HTTP client share no other base class.
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise UserError(f"cannot fetch {address(name)}: {' '.join(lines[:2])[:300]}", _REMEDY) from error


def find(name: Path) -> Path | None:
    """A file that may not exist, on the hub or not."""
    if not is_hub(name):
        return name if name.is_file() else None
    _check_name(name)
    unreached = import_library("huggingface_hub.errors").LocalEntryNotFoundError
    try:
        return fetch(name)
    except UserError as error:
        if isinstance(error.__cause__, unreached) and not import_library("huggingface_hub.constants").HF_HUB_OFFLINE:
            warn(f"the hub does not answer, so {address(name)} is taken not to exist")
        return None


def pinned(name: Path, fetched: Path) -> Path:
    """The name at the commit that `fetch` took it from, so that the files around it come from that commit too."""
    if not is_hub(name):
        return fetched
    scheme, owner, repo, *file = name.parts
    return Path(scheme, owner, f"{repo.partition('@')[0]}@{fetched.parents[len(file) - 1].name}", *file)


def _check_name(name: Path) -> None:
    if len(name.parts) <= _REPO_PARTS or ".." in name.parts:
        raise UserError(f"{address(name)} does not name a file on the hub", "Write it as hf://OWNER/REPO/FILE")
