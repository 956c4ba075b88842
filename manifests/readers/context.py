"""What every reader is given: the settings, the ledger, and a place for warnings."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from manifests.ledger import Item, Ledger
from manifests.mirror import unmirrored_text
from manifests.readers.columns import parse_column_flags
from manifests.settings import PrepareSettings
from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile
from zipssl.messages import warn


class Origin(NamedTuple):
    """A manifest, or a folder of audio, that cuts were read from."""

    path: Path
    format: str
    split: str | None = None  # As its path names it.


class ReadContext:
    def __init__(self, settings: PrepareSettings, scratch: Path) -> None:
        self.settings, self.scratch, self.ledger = settings, scratch, Ledger(scratch)
        self.columns = parse_column_flags(settings.columns)  # role -> the name that a table gives it
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, object] = {}

    def file(self, path: Path) -> TextFile:
        return TextFile(path, self.settings.encoding or "UTF-8")

    def read(self, path: Path, is_lhotse: bool = False) -> TextFile:
        """Like `file`, and records in the ledger that it was read. lhotse's manifests are always UTF-8."""
        self.ledger.record(Item.TEXT_FILE, path, "read")
        file = TextFile(path) if is_lhotse else self.file(path)
        if file.encoding != "UTF-8" and file.looks_like_utf8():
            self.note(f"read as {file.encoding}, but also valid as UTF-8 (if it is, prepare it on its own)", path)
        return file

    def locator(self, manifest: Path, is_lhotse: bool = False) -> AudioLocator:
        return AudioLocator(manifest, self.settings.audio_root, finds_downloads=not is_lhotse)

    def note(self, warning: str, example: object) -> None:
        """Each warning is printed once, at the end, with its first example and a count."""
        self._counts[warning] += 1
        if warning not in self._examples:
            self._examples[warning] = unmirrored_text(str(example), self.scratch)

    def print_notes(self) -> None:
        for warning, count in self._counts.items():
            warn(f"{warning}: {self._examples[warning]}" + (f", and {count - 1:,} more" if count > 1 else ""))
