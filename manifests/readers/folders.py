"""Read whatever the user points at: a manifest, an audio file, or a tree that holds any mixture of them."""

import os
import re
from collections import ChainMap, Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from manifests.cut import Cut, clean_text, file_stem, has_audio_suffix, hash_text, unnamed_cut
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

_SPLIT_WORDS = {"train": "train|training", "dev": "dev|devel|val|valid|validation", "test": "test|testing|eval"}
_COMMON_VOICE_EXTRAS = {"invalidated.tsv", "other.tsv", "reported.tsv", "clip_durations.tsv"}
_WRITTEN = {"cuts_train.jsonl.gz", "cuts_dev.jsonl.gz", "labels", PREVIOUS_FOLDER, SKIPPED_FILE, STORED_AUDIO_FOLDER}
_JUNK = re.compile(r"\.|~\$|__MACOSX$|__pycache__$")
_LIBRISPEECH_ID = re.compile(r"(\d+)[-_](\d+)[-_][\d_]+")
_UNPROMISING_FILES = 200  # After so many in one folder that are neither audio nor a manifest, the rest are not opened.
# A folder often holds one corpus in several forms. The first group that is there is read.
_PRECEDENCE = [{Format.CUTS}, {Format.RECORDINGS}, {Format.KALDI}, {Format.FAIRSEQ}, {Format.JSON_ROWS, Format.TABLE}]

_Items = Iterator[tuple[Source, Cut]]


def read_source(path: Path, options: ReadOptions) -> _Items:
    if path.is_dir():
        return _Walk(path, options).folder(path, False, ChainMap())
    kind = recognise(path, options, was_named=True)
    if kind is None:
        raise unrecognised(path, options)
    source = Source(path, kind)
    if kind is Format.AUDIO:
        cut = unnamed_cut(os.path.abspath(path))
        cut.text = text_beside(cut.audio, options)
        return iter([(source, cut)])
    return ((source, cut) for cut in read_manifest(path, kind, options))


class _Walk:
    def __init__(self, root: Path, options: ReadOptions) -> None:
        self._root, self._options = root, options
        self._visited: set[str] = set()
        self._listed: set[int] = set()  # Hashes of the audio files that a table has described.

    def folder(self, folder: Path, is_dev: bool, texts: ChainMap[str, str]) -> _Items:
        if (real := os.path.realpath(folder)) in self._visited:  # Links may form a loop.
            return
        self._visited.add(real)
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, entry.is_dir()) for entry in listing if not _JUNK.match(entry.name))
        if real == os.path.realpath(self._options.manifest_dir) or (folder / RECORD_FILE).exists():
            is_named_source = folder == self._root and real != os.path.realpath(self._options.manifest_dir)
            if not is_named_source:  # What an earlier run wrote among the corpus is not part of it.
                own = _WRITTEN if (folder / RECORD_FILE).exists() else {STORED_AUDIO_FOLDER}
                entries = [entry for entry in entries if entry[0] not in own]
        names = [name for name, is_dir in entries if not is_dir]
        subfolders = [folder / name for name, is_dir in entries if is_dir]
        audio, manifests, lists = self._sort_files(folder, names)

        kinds = next((group for group in _PRECEDENCE if group & set(manifests.values())), set())
        wanted = [path for path, kind in manifests.items() if kind in kinds and path.name not in _COMMON_VOICE_EXTRAS]
        chosen = self._by_split(wanted, keep_unnamed=False)
        # Tables often cover a part of the audio around them. Other manifests, or a choice among them, are the corpus.
        is_partial = not manifests or (Format.TABLE in kinds and len(chosen) == len(manifests))
        for path, named_dev in chosen:
            source = Source(path, manifests[path], is_dev or named_dev)
            for cut in read_manifest(path, manifests[path], self._options):
                if is_partial:
                    self._listed.add(hash_text(cut.audio))
                yield source, cut
        if chosen and not is_partial:
            return
        for path in lists:
            texts = texts.new_child(read_transcript_list(path, self._options))
        source = Source(self._root, Format.AUDIO, is_dev)
        yield from ((source, cut) for cut in self._audio_cuts(folder, audio, names, texts))
        for path, named_dev in self._by_split(subfolders, keep_unnamed=True):
            yield from self.folder(path, is_dev or named_dev, texts)

    def _sort_files(self, folder: Path, names: list[str]) -> tuple[list[str], dict[Path, Format], list[Path]]:
        """The names of the audio files, the manifests, and the lists of transcripts."""
        audio = [name for name in names if has_audio_suffix(name)]
        stems = {name.partition(".")[0].casefold() for name in audio}
        manifests, lists, misses = {}, [], 0
        for name in names:
            is_sidecar = name.partition(".")[0].casefold() in stems and not _has_table_suffix(name)
            if has_audio_suffix(name) or is_sidecar or not (path := folder / name).is_file():
                continue
            is_promising = misses < _UNPROMISING_FILES or _has_table_suffix(name)
            kind = found_format(path, self._options) if is_promising and not name.endswith(".trans.txt") else None
            if kind is Format.AUDIO:
                audio.append(name)
            elif kind not in (None, Format.SUPERVISIONS):
                manifests[path] = kind
            elif is_transcript_list(name):
                lists.append(path)
            else:
                misses += 1
                if name.lower().endswith((".km", ".wrd", ".ltr")) and not any(map(_has_table_suffix, names)):
                    self._options.notes.add("not used, as there is no fairseq list to match it to audio", path)
        return audio, manifests, lists

    def _audio_cuts(self, folder: Path, audio: list[str], names: list[str], texts: ChainMap[str, str]) -> Iterator[Cut]:
        by_folded_name = {name.casefold(): name for name in names}
        prefix = os.path.abspath(folder)
        stems = Counter(map(file_stem, audio))
        for name in audio:
            cut = unnamed_cut(os.path.join(prefix, name))
            if hash_text(cut.audio) in self._listed:
                continue
            if stems[cut.id] > 1:
                cut.id = name
                self._options.notes.add("kept, though another file has the same name but for its extension", cut.audio)
            sidecars = (by_folded_name.get(each.casefold()) for each in sidecar_names(name))
            if sidecar := next(filter(None, sidecars), None):
                cut.text = read_sidecar(folder / sidecar, self._options)
            else:
                cut.text = clean_text(texts.get(file_stem(name).casefold()))
            if (parts := _LIBRISPEECH_ID.fullmatch(cut.id)) and prefix.endswith(f"/{parts[1]}/{parts[2]}"):
                cut.speaker = parts[1]
            yield cut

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
