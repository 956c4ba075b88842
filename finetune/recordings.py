"""What `transcribe` is asked to hear: audio files, the audio under folders, and the cuts of cuts files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from zipssl.audio.io import stream_audio
from zipssl.data.corpus import Corpus
from zipssl.data.cut import has_audio_suffix
from zipssl.errors import UserError

_UNSAFE_IN_NAME = re.compile(r"^\.|[%/\\\0]")


@dataclass(frozen=True)
class Recording:
    audio: Path
    stem: Path  # of its transcript, below --out
    read: Callable[[], Iterable[np.ndarray]]  # 16 kHz blocks
    cut_id: str | None = None

    def __str__(self) -> str:
        return self.cut_id or str(self.audio)


def find_recordings(paths: Sequence[Path]) -> list[Recording]:
    for path in paths:
        if path.suffix == ".pt":
            raise UserError(f"{path} is a model, not audio.", f"Give it as --checkpoint {path}.")
        if str(path) == "-":
            raise UserError("Standard input is read only as a stream.", "Give --stream -, or name a file.")
        if not path.is_file() and not path.is_dir():
            raise UserError(f"The audio file {path} does not exist.", "Name audio files, folders or cuts files.")
    # Folders below the common one are kept, so that a/1.wav and b/1.wav get different files.
    folders = [os.path.abspath(path if path.is_dir() else path.parent) for path in paths if not _is_cuts(path)]
    root = os.path.commonpath(folders or ["/"])
    found: dict[Path | tuple[Path, int], Recording] = {}
    for path in paths:
        if _is_cuts(path):
            found |= {(path, index): each for index, each in enumerate(_cuts(Corpus.open(path)))}
            continue
        if not (files := list(_audio_under(path)) if path.is_dir() else [path]):
            cuts = min(path.glob("cuts_*.jsonl.gz"), default=None)
            raise UserError(f"There is no audio file under {path}.", f"Name {cuts or 'audio files or cuts files'}.")
        for file in files:
            stem = Path(os.path.abspath(file)).relative_to(root).with_suffix("")
            found.setdefault(file, Recording(file, stem, partial(stream_audio, file)))
    return list(found.values())


def _is_cuts(path: Path) -> bool:
    return path.name.lower().endswith((".jsonl", ".jsonl.gz", ".json", ".json.gz")) and path.is_file()


def _cuts(corpus: Corpus) -> Iterator[Recording]:
    """In the file's order."""

    def read(row: int) -> list[np.ndarray]:
        return [corpus.load_audio(row)]

    for _, cut_id, row in sorted(
        (cut.line, cut.id, row) for row, cut in enumerate(map(corpus.cut, range(len(corpus))))
    ):
        name = _UNSAFE_IN_NAME.sub(lambda found: f"%{ord(found[0]):02X}", cut_id)
        yield Recording(corpus.audio_path(row), Path(name), partial(read, row), cut_id)


def _audio_under(top: Path) -> Iterator[Path]:
    """Hidden files and folders are left out. Links are followed, but no folder is read twice."""
    seen = {top.resolve()}
    for folder, subfolders, names in os.walk(top, followlinks=True):
        targets = {Path(folder, name).resolve(): name for name in sorted(subfolders, reverse=True) if name[0] != "."}
        subfolders[:] = sorted(name for target, name in targets.items() if target not in seen)
        seen.update(targets)
        yield from (Path(folder, name) for name in sorted(names) if has_audio_suffix(name) and name[0] != ".")
