"""Write cuts files, and put them in the place of earlier ones without losing those."""

import filecmp
import gzip
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path
from typing import IO

from zipssl.data.corpus import find_test_sets
from zipssl.files import atomic_write, file_lock
from zipssl.messages import warn

RECORD_FILE = "prepared.json"
PREVIOUS_FOLDER = "previous"
STORED_AUDIO_FOLDER = "stored-audio"
SHAR_FOLDER = "shar"
SKIPPED_FILE = "skipped.txt"
LEFT_OUT_FILE = "left-out.txt"
WRITTEN_BESIDE_CUTS = (
    RECORD_FILE,
    PREVIOUS_FOLDER,
    STORED_AUDIO_FOLDER,
    SHAR_FOLDER,
    SKIPPED_FILE,
    LEFT_OUT_FILE,
    "labels",
)


def is_prepared(cuts_path: Path) -> bool:
    """Whether `prepare` wrote this file of cuts, or the Shar shard."""
    is_packed = cuts_path.parent.parent.name == SHAR_FOLDER
    return (cuts_path.parents[2 * is_packed] / RECORD_FILE).exists()


@contextmanager
def cuts_writer(path: Path) -> Iterator[IO[bytes]]:
    """A gzip file without a name or time in its header, so that the same cuts always give the same bytes."""
    with (
        atomic_write(path) as file,
        gzip.GzipFile("", "wb", compresslevel=2, fileobj=file, mtime=0) as packed,
        BufferedWriter(packed, 1 << 20) as buffered,
    ):
        yield buffered


@contextmanager
def scratch_in(manifest_dir: Path) -> Iterator[Path]:
    """A working folder inside the manifest dir. A run that fails removes the folders that it created."""
    made = [folder for folder in (manifest_dir, *manifest_dir.parents) if not folder.exists()]
    lock = manifest_dir / ".lock"
    try:
        with file_lock(lock):
            for stale in manifest_dir.glob(".scratch-*"):  # left by a killed run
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


def install(files: list[Path], manifest_dir: Path) -> None:
    """Move files and folders into the manifest dir. An unchanged one is not touched, so that its index stays valid."""
    targets = {file: manifest_dir / file.name for file in files}
    changed = [file for file, target in targets.items() if not (target.exists() and _are_same(file, target))]
    replaced = [targets[file] for file in changed if targets[file].exists()]
    with suppress(OSError, ValueError, KeyError):  # An earlier run's other test sets may be in train now.
        earlier = json.loads((manifest_dir / RECORD_FILE).read_bytes())["test_sets"]
        tests = find_test_sets(manifest_dir).items()
        replaced += [path for split, path in tests if split in earlier and path not in targets.values()]
    # All the old ones go first: a kill in between must not leave a new train set beside an old dev set.
    for target in replaced:
        (manifest_dir / PREVIOUS_FOLDER).mkdir(exist_ok=True)
        shutil.rmtree(manifest_dir / PREVIOUS_FOLDER / target.name, ignore_errors=True)
        os.replace(target, manifest_dir / PREVIOUS_FOLDER / target.name)
    for file in changed:
        os.replace(file, targets[file])
    if replaced:
        warn(
            f"the cuts in {manifest_dir} have changed; the earlier ones are now in {manifest_dir / PREVIOUS_FOLDER}. "
            "Labels and runs made from those may have to be made again"
        )


def _are_same(one: Path, other: Path) -> bool:
    if not (one.is_dir() and other.is_dir()):
        return filecmp.cmp(one, other, False)
    names = set(os.listdir(one))
    return names == set(os.listdir(other)) and all(_are_same(one / name, other / name) for name in names)
