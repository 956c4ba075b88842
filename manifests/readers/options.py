"""What every reader is told, and how it reports back."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile


class Source(NamedTuple):
    """A manifest, or a folder of audio, that cuts were read from."""

    path: Path
    format: str
    is_dev: bool = False  # Its name says so.


class Notes:
    """Things that the user should hear of once, however often they occur."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, what: str, example: object) -> None:
        self.counts[what] += 1
        self._examples.setdefault(what, str(example))

    def sentences(self) -> list[str]:
        return [
            f"{what}: {self._examples[what]}" + (f", and {count - 1:,} more" if count > 1 else "")
            for what, count in self.counts.items()
        ]


@dataclass(frozen=True)
class ReadOptions:
    manifest_dir: Path
    max_cut_duration_s: float
    allow_commands: bool = False
    encoding: str | None = None
    audio_root: Path | None = None
    columns: dict[str, str] = field(default_factory=dict)  # role -> the name that a table gives it
    dev: Path | None = None  # If it is given, no other dev set is looked for.
    notes: Notes = field(default_factory=Notes)

    def file(self, path: Path) -> TextFile:
        return TextFile(path, self.encoding)

    def locator(self, manifest: Path) -> AudioLocator:
        return AudioLocator(manifest, self.audio_root)
