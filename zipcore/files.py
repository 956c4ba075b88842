"""Files that are either whole or absent, and that say which format they are in."""

import fcntl
import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from zipcore.errors import LaterFormatError, UserError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path, mode: str = "wb") -> Iterator[IO[Any]]:
    """Write beside `path`, and rename over it only once every byte is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with open(partial, mode, encoding=None if "b" in mode else "utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write does not say where
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path, "w") as file:
        json.dump(content, file, indent=2, ensure_ascii=False, default=str)
        file.write("\n")


def strict_json(value: Any) -> Any:
    """`value` with paths as text, and null for the NaN and infinity that JSON lacks."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def check_version(found: object, supported: int, path: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{path} has no format version, so zipssl did not write it", "Check the path")
    if found > supported:
        raise LaterFormatError(
            f"{path} has format version {found}, and this zipssl reads up to {supported}", "Upgrade zipssl"
        )


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Wait for `path`, and hold it. The kernel frees the lock of a killed process, so none is ever stale."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
