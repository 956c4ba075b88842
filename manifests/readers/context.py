"""What every reader is given: the settings, and a place for warnings."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from manifests.readers.columns import parse_column_flags
from manifests.settings import PrepareSettings
from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile
from zipssl.messages import warn


class Origin(NamedTuple):
    """A manifest, or a folder of audio, that cuts were read from."""

    path: Path
    format: str
    is_dev: bool = False


class ReadContext:
    def __init__(self, settings: PrepareSettings) -> None:
        self.settings = settings
        self.columns = parse_column_flags(settings.columns)  # role -> the name that a table gives it
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, object] = {}

    def file(self, path: Path) -> TextFile:
        return TextFile(path, self.settings.encoding or "UTF-8")

    def locator(self, manifest: Path) -> AudioLocator:
        return AudioLocator(manifest, self.settings.audio_root)

    def note(self, warning: str, example: object) -> None:
        """Each warning is printed once, at the end, with its first example and a count."""
        self._counts[warning] += 1
        self._examples.setdefault(warning, example)

    def print_notes(self) -> None:
        for warning, count in self._counts.items():
            warn(f"{warning}: {self._examples[warning]}" + (f", and {count - 1:,} more" if count > 1 else ""))
