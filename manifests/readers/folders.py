"""Read whatever the user points at: a manifest, an audio file, or a tree that holds any mixture of them."""

import os
import re
from collections import ChainMap, Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from manifests.output import PREVIOUS_FOLDER, RECORD_FILE, SKIPPED_FILE, STORED_AUDIO_FOLDER
from manifests.readers.options import ReadOptions, Source
from manifests.readers.recognise import Format, found_format, read_manifest, recognise, unrecognised
from manifests.readers.transcripts import (
    is_transcript_list,
    read_sidecar,
    read_transcript_list,
    sidecar_names,
    text_beside,
)
from zipssl.data.cut import Cut, clean_text, file_stem, folder_of, has_audio_suffix, hash_text, unnamed_cut

_SPLIT_WORDS = {"train": "train|training", "dev": "dev|devel|val|valid|validation", "test": "test|testing|eval"}
_COMMON_VOICE_EXTRAS = {"invalidated.tsv", "other.tsv", "reported.tsv", "clip_durations.tsv"}
_WRITTEN = {"cuts_train.jsonl.gz", "cuts_dev.jsonl.gz", "labels", PREVIOUS_FOLDER, SKIPPED_FILE, STORED_AUDIO_FOLDER}
_JUNK = re.compile(r"\.|~\$|__MACOSX$|__pycache__$")
_NO_MANIFESTS = (".trans.txt", ".trans.tsv", ".book.tsv")  # LibriSpeech's and LibriTTS's lists.
_TEXT_FOLDERS = ("txt", "text", "texts", "transcripts", "transcriptions", "Transcripts", "lab")
_LIBRISPEECH_ID = re.compile(r"(\d+)[-_](\d+)[-_][\d_]+")
_UNPROMISING_FILES = 200  # After so many in one folder that are neither audio nor a manifest, the rest are not opened.
# A folder often holds one corpus in several forms. The first group that is there is read.
_PRECEDENCE = [{Format.CUTS}, {Format.RECORDINGS}, {Format.KALDI}, {Format.FAIRSEQ}, {Format.JSON_ROWS, Format.TABLE}]

_Items = Iterator[tuple[Source, Cut]]


def read_source(path: Path, options: ReadOptions) -> _Items:
    if path.is_dir():
        return _Tree(path, options).read()
    kind = recognise(path, options, was_named=True)
    if kind is None:
        raise unrecognised(path, options)
    source = Source(path, kind)
    if kind is Format.AUDIO:
        cut = unnamed_cut(os.path.abspath(path))
        cut.text = text_beside(cut.audio, options)
        return iter([(source, cut)])
    return ((source, cut) for cut in read_manifest(path, kind, options))


@dataclass(frozen=True)
class _Folder:
    path: Path
    is_dev: bool
    manifests: list[Source]
    is_described: bool  # Its manifests are the whole corpus. A table, though, often covers part of the audio around it.
    lists: tuple[Path, ...]  # Of transcripts, here and above.
    audio_without_suffix: list[str]


class _Tree:
    """Reads the manifests first, and then the audio that they leave undescribed."""

    def __init__(self, root: Path, options: ReadOptions) -> None:
        self._root, self._options = root, options
        self._folders: dict[Path, _Folder] = {}
        self._transcript_list = lru_cache(8)(lambda path: read_transcript_list(path, options))
        self._survey(root, False, (), set())

    def read(self) -> _Items:
        described: set[int] = set()  # Hashes of the paths of files and folders.
        loose = [folder for folder in self._folders.values() if not folder.is_described]
        for folder in self._folders.values():
            for source in folder.manifests:
                for cut in read_manifest(source.path, Format(source.format), self._options):
                    if loose:
                        described.add(hash_text(folder_of(cut.audio) if folder.is_described else cut.audio))
                    yield source, cut
        for folder in loose:
            if hash_text(os.path.abspath(folder.path)) not in described:
                source = Source(self._root, Format.AUDIO, folder.is_dev)
                yield from ((source, cut) for cut in self._audio_cuts(folder, described))

    def _survey(self, folder: Path, is_dev: bool, lists: tuple[Path, ...], visited: set[str]) -> None:
        if (real := os.path.realpath(folder)) in visited:  # Links may form a loop.
            return
        visited.add(real)
        names, subfolders = self._listing(folder)
        audio, found, own_lists = self._sort_files(folder, names)
        kinds = next((group for group in _PRECEDENCE if group & set(found.values())), set())
        wanted = [path for path, kind in found.items() if kind in kinds and path.name not in _COMMON_VOICE_EXTRAS]
        manifests = [
            Source(path, found[path], is_dev or dev) for path, dev in self._by_split(wanted, keep_unnamed=False)
        ]
        is_described = bool(manifests) and (Format.TABLE not in kinds or len(manifests) < len(found))
        lists = (*own_lists, *lists)
        self._folders[folder] = _Folder(folder, is_dev, manifests, is_described, lists, audio)
        if not is_described:
            for path, dev in self._by_split([folder / name for name in subfolders], keep_unnamed=True):
                self._survey(path, is_dev or dev, lists, visited)

    def _listing(self, folder: Path) -> tuple[list[str], list[str]]:
        """The names of its files and of its folders. What an earlier run wrote among the corpus is not part of it."""
        is_output = os.path.realpath(folder) == os.path.realpath(self._options.manifest_dir)
        was_written = (folder / RECORD_FILE).exists() and (is_output or folder != self._root)
        own = _WRITTEN if was_written else {STORED_AUDIO_FOLDER} if is_output else set()
        with os.scandir(folder) as listing:
            entries = sorted((e.name, e.is_dir()) for e in listing if not _JUNK.match(e.name) and e.name not in own)
        return [name for name, is_dir in entries if not is_dir], [name for name, is_dir in entries if is_dir]

    def _sort_files(self, folder: Path, names: list[str]) -> tuple[list[str], dict[Path, Format], list[Path]]:
        """Among the files not named as audio: those that are audio, the manifests, and the lists of transcripts."""
        stems = {name.partition(".")[0].casefold() for name in names if has_audio_suffix(name)}
        audio, lists, misses = [], [], 0
        manifests: dict[Path, Format] = {}
        for name in names:
            is_sidecar = name.partition(".")[0].casefold() in stems and not _has_table_suffix(name)
            if has_audio_suffix(name) or is_sidecar or not (path := folder / name).is_file():
                continue
            is_promising = (misses < _UNPROMISING_FILES or _has_table_suffix(name)) and not name.endswith(_NO_MANIFESTS)
            kind = found_format(path, self._options) if is_promising else None
            if kind is Format.AUDIO:
                audio.append(name)
            elif kind not in (None, Format.SUPERVISIONS):
                manifests[path] = kind
            elif is_transcript_list(name):
                lists.append(path)
            else:
                misses += 1
                if stems and name.lower().endswith(".txt") and re.search(r"\d", name) and is_promising:
                    self._options.notes.add("not used as a transcript, as no audio file beside it has that name", path)
                if name.lower().endswith((".km", ".wrd", ".ltr")) and not any(map(_has_table_suffix, names)):
                    self._options.notes.add("not used, as there is no fairseq list to match it to audio", path)
        return audio, manifests, lists

    def _audio_cuts(self, folder: _Folder, described: set[int]) -> Iterator[Cut]:
        names, _ = self._listing(folder.path)
        if not (audio := [*filter(has_audio_suffix, names), *folder.audio_without_suffix]):
            return
        sidecars = {name.casefold(): (path, name) for path in self._mirrors(folder.path) for name in os.listdir(path)}
        sidecars |= {name.casefold(): (folder.path, name) for name in names}
        texts = ChainMap(*map(self._transcript_list, folder.lists))
        prefix, stems = os.path.abspath(folder.path), Counter(map(file_stem, audio))
        for name in audio:
            cut = unnamed_cut(os.path.join(prefix, name))
            if hash_text(cut.audio) in described:
                continue
            if stems[cut.id] > 1:
                cut.id = name
                self._options.notes.add("kept, though another file has the same name but for its extension", cut.audio)
            if sidecar := next(filter(None, (sidecars.get(each.casefold()) for each in sidecar_names(name))), None):
                cut.text = read_sidecar(Path(*sidecar), self._options)
            else:
                cut.text = clean_text(texts.get(file_stem(name).casefold()))
            if (parts := _LIBRISPEECH_ID.fullmatch(cut.id)) and prefix.endswith(f"/{parts[1]}/{parts[2]}"):
                cut.speaker = parts[1]
            yield cut

    def _mirrors(self, folder: Path) -> list[Path]:
        """Folders that may hold this one's transcripts, as `txt/anna` does for `wav/anna`."""
        parts = folder.relative_to(self._root).parts
        paths = (
            self._root.joinpath(*parts[:place], name, *parts[place + 1 :])
            for place in range(len(parts) + 1)
            for name in _TEXT_FOLDERS
        )
        return [path for path in paths if path in self._folders]

    def _by_split(self, paths: list[Path], keep_unnamed: bool) -> list[tuple[Path, bool]]:
        """(path, whether it is dev). Beside something named train, the corpus's own splits are respected."""
        splits = {path: _split_of(path.name) for path in paths}
        if "train" not in splits.values():
            return [(path, False) for path in paths]
        kept = {"train", *([] if self._options.dev else ["dev"]), *([None] if keep_unnamed else [])}
        for path in paths:
            if splits[path] not in kept and not (self._options.dev and path.samefile(self._options.dev)):
                self._options.notes.add("left out, as it is not named train (give it as a source to use it)", path)
        return [(path, splits[path] == "dev") for path in paths if splits[path] in kept]


def _split_of(name: str) -> str | None:
    found = (split for split, words in _SPLIT_WORDS.items() if re.search(f"(?<![a-z])({words})(?![a-z])", name.lower()))
    splits = list(islice(found, 2))
    return splits[-1] if splits else None  # Kaldi's train_dev is a dev set.


def _has_table_suffix(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".xlsx", ".jsonl", ".jsonl.gz", ".scp"))
