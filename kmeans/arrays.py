"""Arrays with a JSON header in one `.npz`: atomic, checksummed, and never pickled."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from zipssl.errors import UserError
from zipssl.files import atomic_write, check_version

FORMAT_VERSION = 1
T = TypeVar("T")


class DamagedFile(UserError):
    pass


def save_arrays(path: Path, header: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **header})
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, header=text, **arrays)


def load_arrays(path: Path, build: Callable[[dict[str, Any], Any], T]) -> T | None:
    """`build` gets the header and the arrays by name, which are read on demand. None if there is no file."""
    if not path.exists():
        return None
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            header = dict(json.loads(str(arrays["header"])))
            check_version(header.get("format_version"), FORMAT_VERSION, path)
            return build(header, arrays)
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError) as error:
        raise DamagedFile(f"{path} is damaged", "Delete it, and run `python -m ssl.kmeans` again") from error
