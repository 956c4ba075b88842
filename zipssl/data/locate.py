"""Find the audio that a manifest names, also after the corpus has moved or come from Windows."""

import os
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from zipssl.data.cut import has_audio_suffix

_USUAL_SUFFIXES = (".wav", ".flac", ".mp3", ".opus", ".ogg", ".sph", ".m4a")
_USUAL_FOLDERS = ("clips", "wavs", "wav", "audio")
_PARENTS_SEARCHED = 5


class AudioLocator:
    """Looks under `audio_root`, the manifest's folder, the working directory and the manifest's parents, in turn."""

    def __init__(self, manifest: Path, audio_root: Path | None = None) -> None:
        folder = Path(os.path.abspath(manifest)).parent
        root = [os.path.abspath(audio_root)] if audio_root else []
        self._near = [*root, str(folder), *filter(os.path.isdir, (str(folder / name) for name in _USUAL_FOLDERS))]
        self._bases = [*self._near, os.getcwd(), *map(str, folder.parents[:_PARENTS_SEARCHED])]
        self._has_root = bool(root)
        self._last = ("", "")
        self._move: tuple[str, str] | None = None  # The prefix that was last replaced, and what replaced it.

    def find(self, written: str) -> str:
        """The file's absolute path, or `written` unchanged if it is nowhere."""
        last = self._last
        if written != last[0]:
            found = next(filter(None, map(self._search, _spellings(written))), None)
            self._last = last = (written, os.path.normpath(found) if found else written)
        return last[1]

    def finds_audio(self, name: str) -> bool:
        """Whether `name` is an audio file without its extension, as in LJSpeech."""
        return " " not in name and any(
            os.path.isfile(os.path.join(folder, name + suffix)) for folder in self._near for suffix in _USUAL_SUFFIXES
        )

    def _search(self, written: str) -> str | None:
        if written.startswith("/") and os.path.isfile(written):
            return written
        path = unquote(written[7:]) if written.startswith("file://") else written
        path = os.path.expanduser(path.replace("\\", "/"))
        move = self._move
        if move and path.startswith(move[0]) and os.path.isfile(found := move[1] + path[len(move[0]) :]):
            return found
        for old, new in self._moves(path):
            if os.path.isfile(found := new + path[len(old) :]):
                self._move = (old, new)
                return found
        for old, new in self._moves(path):
            if (respelled := _in_any_case(new, path[len(old) :])) is not None:
                return respelled
        return None

    def _moves(self, path: str) -> Iterator[tuple[str, str]]:
        """(prefix, its replacement), those that keep more of the path first."""
        whole = [("/", "/")] if path.startswith("/") else [("", base + "/") for base in self._bases]
        yield from whole
        folder = path.rpartition("/")[0]
        if not self._has_root and any(os.path.isdir(new + folder[len(old) :]) for old, new in whole):
            return  # The folder has not moved, so a namesake elsewhere would be another recording.
        for end in (index + 1 for index, character in enumerate(path) if character == "/"):
            for base in self._bases if "/" in path[end:] else self._near:
                yield path[:end], base + "/"


def _spellings(written: str) -> Iterator[str]:
    yield written
    if not has_audio_suffix(written):
        yield from (written + suffix for suffix in _USUAL_SUFFIXES)


def _in_any_case(base: str, relative: str) -> str | None:
    """Windows and macOS ignore letter case and the composition of accents, so their manifests may too."""
    for part in relative.split("/"):
        if not os.path.exists(path := os.path.join(base, part)):
            try:
                name = _names(base, os.stat(base).st_mtime_ns).get(_fold(part))
            except (OSError, ValueError):
                return None
            if name is None:
                return None
            path = os.path.join(base, name)
        base = path
    return base if os.path.isfile(base) else None


@lru_cache(maxsize=32)
def _names(folder: str, _modified_ns: int) -> dict[str, str | None]:
    names: dict[str, str | None] = {}
    for name in os.listdir(folder):
        names[_fold(name)] = None if _fold(name) in names else name
    return names


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
