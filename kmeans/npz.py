"""A dataclass as one `.npz` file: its arrays by name, and its other fields in a JSON header. Nothing is pickled."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import TypeVar

import numpy as np

from zipssl.config import from_dict
from zipssl.errors import UserError
from zipssl.files import atomic_write, check_version

FORMAT_VERSION = 1
T = TypeVar("T")


class DamagedNpzError(UserError):
    pass


def save_npz(path: Path, record: object) -> None:
    values = {name: value for name, value in vars(record).items() if value is not None}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    header = {"format_version": FORMAT_VERSION} | {name: values[name] for name in values if name not in arrays}
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, header=json.dumps(header, default=dataclasses.asdict), **arrays)


def load_npz(path: Path, cls: type[T]) -> T | None:
    """None if there is no file. Arrays for which `cls` has no field are not read."""
    if not path.exists():
        return None
    assert dataclasses.is_dataclass(cls)
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as npz:
            header = dict(json.loads(str(npz["header"])))
            check_version(header.pop("format_version", None), FORMAT_VERSION, path)
            arrays = {field.name: npz[field.name] for field in dataclasses.fields(cls) if field.name in npz}
            return from_dict(cls, header | arrays)
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError) as error:
        raise DamagedNpzError(f"{path} is damaged", "Delete it, and run `python -m ssl.kmeans` again") from error
