"""Write cuts files, and put them in the place of earlier ones without losing those."""

import filecmp
import gzip
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path
from typing import IO

from zipssl.files import atomic_write, file_lock

RECORD_FILE = "prepared.json"
PREVIOUS_FOLDER = "previous"
STORED_AUDIO_FOLDER = "stored-audio"
SKIPPED_FILE = "skipped.txt"


@contextmanager
def cuts_writer(path: Path) -> Iterator[IO[bytes]]:
    """The same lines always give the same bytes."""
    with (
        atomic_write(path) as file,
        gzip.GzipFile("", "wb", compresslevel=2, fileobj=file, mtime=0) as packed,
        BufferedWriter(packed, 1 << 20) as buffered,
    ):
        yield buffered


@contextmanager
def scratch_in(manifest_dir: Path) -> Iterator[Path]:
    """A working folder on the output's disk. A failed run leaves no folder that it made, and clears a killed one's."""
    made = [folder for folder in (manifest_dir, *manifest_dir.parents) if not folder.exists()]
    lock = manifest_dir / ".lock"
    try:
        with file_lock(lock):
            for stale in manifest_dir.glob(".scratch-*"):
                shutil.rmtree(stale)
            with tempfile.TemporaryDirectory(dir=manifest_dir, prefix=".scratch-") as scratch:
                yield Path(scratch)
    except BaseException:
        with suppress(OSError):
            if made:
                lock.unlink()
            for folder in made:
                folder.rmdir()
        raise


def install(files: list[Path], manifest_dir: Path) -> bool:
    """Move files in, and say whether they replaced others. An unchanged one is not touched, and so keeps its index."""
    targets = {file: manifest_dir / file.name for file in files}
    changed = [file for file, target in targets.items() if not (target.exists() and filecmp.cmp(file, target, False))]
    replaced = [targets[file] for file in changed if targets[file].exists()]
    # All the old ones go first: a kill in between must not leave a new train set beside an old dev set.
    for target in replaced:
        (manifest_dir / PREVIOUS_FOLDER).mkdir(exist_ok=True)
        os.replace(target, manifest_dir / PREVIOUS_FOLDER / target.name)
    for file in changed:
        os.replace(file, targets[file])
    return bool(replaced)
