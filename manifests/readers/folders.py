"""Read whatever the user points at: a manifest, an audio file, or a tree that holds any mixture of them."""

import os
import re
from collections import ChainMap, Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from manifests.output import PREVIOUS_FOLDER, RECORD_FILE, SKIPPED_FILE, STORED_AUDIO_FOLDER
from manifests.readers.context import Origin, ReadContext
from manifests.readers.recognise import Format, found_format, read_manifest, recognise, unrecognised
from manifests.readers.transcripts import LIST_NAME, read_transcript_list, text_beside
from zipssl.data.cut import Cut, clean_text, file_stem, folder_of, has_audio_suffix, hash_text, unnamed_cut

_SPLIT_WORDS = {"train": "train|training", "dev": "dev|devel|val|valid|validation", "test": "test|testing|eval"}
_COMMON_VOICE_EXTRAS = {"invalidated.tsv", "other.tsv", "reported.tsv", "clip_durations.tsv"}
_WRITTEN = {"cuts_train.jsonl.gz", "cuts_dev.jsonl.gz", "labels", PREVIOUS_FOLDER, SKIPPED_FILE, STORED_AUDIO_FOLDER}
_JUNK = re.compile(r"\.|~\$|__MACOSX$|__pycache__$")
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|xlsx|jsonl|jsonl\.gz|scp)$", re.IGNORECASE)
_NO_MANIFESTS = (".trans.txt", ".trans.tsv", ".book.tsv")  # LibriSpeech's and LibriTTS's lists.
_TEXT_FOLDERS = ("txt", "text", "texts", "transcripts", "transcriptions", "Transcripts", "lab")
_LIBRISPEECH_ID = re.compile(r"(\d+)[-_](\d+)[-_][\d_]+")
_MAX_UNKNOWN_FILES = 200  # After this many unrecognised files in a folder, only likely manifests are opened.
# A folder often holds one corpus in several forms. The first group that is there is read.
_PRECEDENCE = [{Format.CUTS}, {Format.RECORDINGS}, {Format.KALDI}, {Format.FAIRSEQ}, {Format.JSON_ROWS, Format.TABLE}]

_Items = Iterator[tuple[Origin, Cut]]


def read_source(path: Path, context: ReadContext) -> _Items:
    if path.is_dir():
        return _CorpusTree(path, context).read()
    if (kind := recognise(path, context, was_named=True)) is None:
        raise unrecognised(path, context)
    source = Origin(path, kind)
    if kind is Format.AUDIO:
        cut = unnamed_cut(os.path.abspath(path))
        cut.text = text_beside(cut.audio, context)
        return iter([(source, cut)])
    return ((source, cut) for cut in read_manifest(path, kind, context))


@dataclass(frozen=True)
class _Folder:
    path: Path
    is_dev: bool
    manifests: list[Origin]
    is_described: bool  # Its manifests list the whole corpus, so other audio is ignored. Not so for a lone table.
    lists: tuple[Path, ...]  # Of transcripts, here and above.
    audio_without_suffix: list[str]


class _CorpusTree:
    """Reads the manifests first, and then the audio that they leave undescribed."""

    def __init__(self, root: Path, context: ReadContext) -> None:
        self._root, self._context = root, context
        self._folders: dict[Path, _Folder] = {}
        self._transcript_list = lru_cache(8)(lambda path: read_transcript_list(path, context))
        self._survey(root, False, (), set())

    def read(self) -> _Items:
        described: set[int] = set()  # Hashes of the paths of files and folders.
        loose = [folder for folder in self._folders.values() if not folder.is_described]
        for folder in self._folders.values():
            for source in folder.manifests:
                for cut in read_manifest(source.path, Format(source.format), self._context):
                    if loose:
                        described.add(hash_text(folder_of(cut.audio) if folder.is_described else cut.audio))
                    yield source, cut
        for folder in loose:
            if hash_text(os.path.abspath(folder.path)) not in described:
                source = Origin(self._root, Format.AUDIO, folder.is_dev)
                yield from ((source, cut) for cut in self._audio_cuts(folder, described))

    def _survey(self, folder: Path, is_dev: bool, lists: tuple[Path, ...], visited: set[str]) -> None:
        if (real := os.path.realpath(folder)) in visited:  # Links may form a loop.
            return
        visited.add(real)
        names, subfolders = self._listing(folder)
        audio, found, own_lists = self._sort_files(folder, names)
        kinds = next((group for group in _PRECEDENCE if group & set(found.values())), set())
        wanted = [path for path, kind in found.items() if kind in kinds and path.name not in _COMMON_VOICE_EXTRAS]
        manifests = [Origin(path, found[path], is_dev or dev) for path, dev in self._by_split(wanted, False)]
        is_described = bool(manifests) and (Format.TABLE not in kinds or len(manifests) < len(found))
        lists = (*own_lists, *lists)
        self._folders[folder] = _Folder(folder, is_dev, manifests, is_described, lists, audio)
        if not is_described:
            for path, dev in self._by_split([folder / name for name in subfolders], keep_unnamed=True):
                self._survey(path, is_dev or dev, lists, visited)

    def _listing(self, folder: Path) -> tuple[list[str], list[str]]:
        """The names of its files and of its folders. What an earlier run wrote among the corpus is not part of it."""
        is_output = os.path.realpath(folder) == os.path.realpath(self._context.settings.manifest_dir)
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
            is_sidecar = name.partition(".")[0].casefold() in stems and not _TABLE_SUFFIX.search(name)
            if has_audio_suffix(name) or is_sidecar or not (path := folder / name).is_file():
                continue
            is_opened = (misses < _MAX_UNKNOWN_FILES or _TABLE_SUFFIX.search(name)) and not name.endswith(_NO_MANIFESTS)
            kind = found_format(path, self._context) if is_opened else None
            if kind is Format.AUDIO:
                audio.append(name)
            elif kind not in (None, Format.SUPERVISIONS):
                manifests[path] = kind
            elif LIST_NAME.fullmatch(name):
                lists.append(path)
            else:
                misses += 1
                if stems and name.lower().endswith(".txt") and re.search(r"\d", name) and is_opened:
                    self._context.note("not used as a transcript, as no audio file beside it has that name", path)
                if name.lower().endswith((".km", ".wrd", ".ltr")) and not any(map(_TABLE_SUFFIX.search, names)):
                    self._context.note("not used, as there is no fairseq list to match it to audio", path)
        return audio, manifests, lists

    def _audio_cuts(self, folder: _Folder, described: set[int]) -> Iterator[Cut]:
        names, _ = self._listing(folder.path)
        if not (audio := [*filter(has_audio_suffix, names), *folder.audio_without_suffix]):
            return
        mirrors = self._mirrors(folder.path)
        texts = ChainMap(*map(self._transcript_list, folder.lists))
        prefix, stems = os.path.abspath(folder.path), Counter(map(file_stem, audio))
        for name in audio:
            cut = unnamed_cut(os.path.join(prefix, name))
            if hash_text(cut.audio) in described:
                continue
            if stems[cut.id] > 1:
                cut.id = name
                self._context.note("kept, though another file has the same name but for its extension", cut.audio)
            cut.text = text_beside(cut.audio, self._context, mirrors)
            cut.text = cut.text or clean_text(texts.get(file_stem(name).casefold()))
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
        dev = self._context.settings.dev
        kept = {"train", *([] if dev else ["dev"]), *([None] if keep_unnamed else [])}
        for path in paths:
            if splits[path] not in kept and not (dev and path.samefile(dev)):
                self._context.note("left out, as it is not named train (give it as a source to use it)", path)
        return [(path, splits[path] == "dev") for path in paths if splits[path] in kept]


def _split_of(name: str) -> str | None:
    found = [split for split, words in _SPLIT_WORDS.items() if re.search(f"(?<![a-z])({words})(?![a-z])", name.lower())]
    return found[:2][-1] if found else None  # Kaldi's train_dev is a dev set.
