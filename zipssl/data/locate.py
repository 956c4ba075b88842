"""Find the audio that a manifest names, also after the corpus has moved or come from Windows."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from zipssl.audio.io import LENGTH_TOLERANCE_S, probe_audio
from zipssl.data.cut import Cut, has_audio_suffix
from zipssl.errors import AudioError
from zipssl.messages import say, warn
from zipssl.storage.address import split_container
from zipssl.storage.settings import is_allowed
from zipssl.storage.tar import find_in_tar
from zipssl.urls import is_url

_USUAL_SUFFIXES = (".wav", ".flac", ".mp3", ".opus", ".ogg", ".sph", ".m4a")
_USUAL_FOLDERS = ("clips", "wavs", "wav", "audio", "audios")
_PARENTS_SEARCHED = 5


class AudioLocator:
    """Looks under `audio_root`, the manifest's folder, the working directory and the manifest's parents, in turn."""

    def __init__(self, manifest: Path, audio_root: Path | None = None, finds_downloads: bool = False) -> None:
        """With `finds_downloads`, a URL on a host that was not named is looked for as a path."""
        self._finds_downloads = finds_downloads
        folder = Path(os.path.abspath(manifest)).parent
        root = [os.path.abspath(audio_root)] if audio_root else []
        usual = [folder / name for name in _USUAL_FOLDERS]
        by_split = [each / manifest.name.partition(".")[0] for each in (folder, *usual)]  # audio/test for test.tsv
        self._near = [*root, str(folder), *filter(os.path.isdir, map(str, [*usual, *by_split]))]
        self._bases = [*self._near, os.getcwd(), *map(str, folder.parents[:_PARENTS_SEARCHED])]
        self._has_root = bool(root)
        self._find_file = lru_cache(4)(self._find)  # A recording's cuts usually follow each other.
        self._move: tuple[str, str] | None = None  # The prefix that was last replaced, and what replaced it.

    def find(self, written: str) -> str:
        """The address with its file's absolute path, or `written` unchanged if it is nowhere."""
        container, rest = split_container(written)
        return self._find_file(container) + rest

    def _find(self, written: str) -> str:
        if not written or (is_url(written) and (is_allowed(written) or not self._finds_downloads)):
            return written
        found = next(filter(None, map(self._search, _spellings(written))), None)
        stem, mark, name = written.partition(".tar/")
        if not found and mark and (tar := self._search(stem + ".tar")):
            return str(find_in_tar(f"{os.path.normpath(tar)}/{name}") or written)
        return os.path.normpath(found) if found else written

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
            if (respelled := in_any_case(new, path[len(old) :])) is not None:
                return respelled
        return None

    def _moves(self, path: str) -> Iterator[tuple[str, str]]:
        """(prefix, its replacement), those that keep more of the path first."""
        whole = [("/", "/")] if path.startswith("/") else [("", base + "/") for base in self._bases]
        yield from whole
        folder = path.rpartition("/")[0]
        if not self._has_root and any(os.path.isdir(new + folder[len(old) :]) for old, new in whole):
            return  # The folder has not moved, so a file of that name elsewhere is another recording.
        for end in (index + 1 for index, character in enumerate(path) if character == "/"):
            for base in self._bases if "/" in path[end:] else self._near:
                yield path[:end], base + "/"


class Relocation:
    """Where the audio of a cuts file is now. It is worked out once, so that loading a cut never searches."""

    def __init__(self, manifest: Path, sample: Iterable[Cut], all_cuts: Iterable[Cut]) -> None:
        self._manifest = manifest
        self._moves: list[tuple[str, str]] = []  # (a prefix as written, the folder that replaces it)
        self._renamed: dict[str, str] = {}  # Files whose own names differ, such as in letter case.
        self._learn(sample)
        if self._renamed:
            self._learn(all_cuts)
            say(f"{manifest}: some audio files are spelled otherwise on disk, as in {min(self._renamed.values())}")

    def path_of(self, address: str) -> str:
        if not (self._moves or self._renamed):
            return address
        container, rest = split_container(address)
        stem, mark, name = container.partition(".tar/")
        if mark and os.path.isfile(tar := self._file_of(stem + ".tar")):
            return f"{tar}/{name}"
        return self._file_of(container) + rest

    def _file_of(self, written: str) -> str:
        if written in self._renamed or not self._moves:
            return self._renamed.get(written, written)
        path = written.replace("\\", "/")
        moved = (new + path[len(old) :] for old, new in [("/", "/"), *self._moves] if path.startswith(old))
        return next(filter(os.path.isfile, moved), written)

    def _learn(self, cuts: Iterable[Cut]) -> None:
        locator, rejected = AudioLocator(self._manifest), None
        for cut in cuts:
            if is_url(cut.audio):
                continue
            written = split_container(cut.audio)[0]
            if (known := self._file_of(written)).startswith("/") and os.path.isfile(known):
                continue
            if (address := locator.find(cut.audio)) == cut.audio:
                continue
            found, rest = split_container(address)
            if rest and written == cut.audio:  # lhotse's `shard.tar/name`
                written = written.partition(".tar/")[0] + ".tar"
                if self._file_of(written) == found:
                    continue
            old, new = written.replace("\\", "/").split("/"), found.split("/")
            num_kept = len(list(takewhile(bool, map(str.__eq__, old[::-1], new[::-1]))))  # the shared tail
            if num_kept < len(old) and not _holds(address, cut):  # A relative path that is found whole has not moved.
                rejected = f"{written} is missing, and {found} is not used for it, as its length differs"
            elif num_kept:
                move = "/".join([*old[:-num_kept], ""]), "/".join([*new[:-num_kept], ""])
                self._moves.append(move)
                say(f"{self._manifest}: audio listed under {move[0] or './'} is read from {move[1]}")
            else:
                self._renamed[written] = found
        if rejected:
            warn(rejected)


def _holds(audio: str, cut: Cut) -> bool:
    """Whether the file has the length that the manifest declares, or failing that reaches the cut."""
    try:
        length_s = probe_audio(audio).duration_s
    except AudioError:
        return False
    return abs(length_s - cut.info.duration_s) <= LENGTH_TOLERANCE_S if cut.info else length_s > cut.start_s


def _spellings(written: str) -> Iterator[str]:
    yield written
    if not has_audio_suffix(written):
        yield from (written + suffix for suffix in _USUAL_SUFFIXES)


def in_any_case(base: str, relative: str) -> str | None:
    """Windows and macOS ignore letter case and the composition of accents, so their manifests may too."""
    for part in relative.split("/"):
        if not os.path.exists(path := os.path.join(base, part)):
            try:
                name = _names(base, os.stat(base).st_mtime_ns).get(fold_name(part))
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
        names[fold_name(name)] = None if fold_name(name) in names else name
    return names


def fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
