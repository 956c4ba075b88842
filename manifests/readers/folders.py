"""Read whatever the user points at: a manifest, an audio file, or a tree that holds any mixture of them."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from pathlib import Path

from manifests.disk_dict import DiskDict
from manifests.ledger import Item, Reason
from manifests.mirror import expand_shards, is_mirrored, make_mirror, unmirrored, unmirrored_text
from manifests.output import RECORD_FILE, STORED_AUDIO_FOLDER, WRITTEN_BESIDE_CUTS
from manifests.readers.archives import Archive, archive_by_name, archive_kind, read_archive
from manifests.readers.context import Origin, ReadContext
from manifests.readers.recognise import Format, found_format, may_hold_text, read_manifest, recognise, unrecognised
from manifests.readers.shar import find_shards
from manifests.readers.sidecars import SIDECAR_SUFFIXES, add_text_beside
from manifests.readers.transcripts import TranscriptIndex
from manifests.splits import is_held_out, is_test, split_of, split_of_folder, split_of_path
from zipssl.data.cut import Cut, file_stem, folder_of, has_audio_suffix, unnamed_cut
from zipssl.data.lhotse_format import move_audio
from zipssl.errors import UserError
from zipssl.urls import as_path, is_url

_COMMON_VOICE_EXTRAS = {"invalidated.tsv", "other.tsv", "reported.tsv", "clip_durations.tsv"}
_JUNK = re.compile(r"\.|~\$|__MACOSX$|__pycache__$")
_DOCUMENT = re.compile(r"readme|licen[cs]e|copying|changelog|citation|.*\.(md|html?|py|sh|log)$", re.IGNORECASE)
_NOISE = re.compile(r"musan|(?<![a-z])rirs?(?![a-z])|background.noise|(?<![a-z])noises?[._][^/]*$", re.IGNORECASE)
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|xlsx|jsonl|jsonl\.gz|scp)$", re.IGNORECASE)
_NO_MANIFESTS = (".trans.txt", ".trans.tsv", ".book.tsv", ".wrd", ".ltr", ".km")  # LibriSpeech, LibriTTS, fairseq
_LIBRISPEECH_ID = re.compile(r"(\d+)[-_](\d+)[-_][\d_]+")
_MAX_UNKNOWN_FILES = 200  # After this many unrecognised files in a folder, only likely manifests are opened.
# A folder often holds one split in several forms. The one with the lowest number is read.
_PRECEDENCE: dict[str, int] = {Format.CUTS: 0, Format.RECORDINGS: 1, Format.KALDI: 2, Format.FAIRSEQ: 3}
_PRECEDENCE |= {Format.JSON_ROWS: 4, Format.TABLE: 4}
_TABLES = (Format.JSON_ROWS, Format.TABLE)

Proposals = Iterator[tuple[Origin, Cut]]


def read_source(path: Path, context: ReadContext) -> Proposals:
    """The cuts that `path` holds, each with the split that the corpus gives it, if any."""
    if is_url(str(path)):
        return _read_url(str(path), context)
    if path.is_dir():
        return CorpusTree(path, context).read()
    files = [path] if path.exists() else map(Path, expand_shards(str(path)))
    return ((origin._replace(path=path), cut) for file in files for origin, cut in _read_file(file, context))


def _read_url(url: str, context: ReadContext) -> Proposals:
    try:
        for origin, cut in read_source(make_mirror(url, context.scratch), context):
            move_audio(cut, unmirrored)
            yield origin._replace(path=as_path(unmirrored(str(origin.path)))), cut
    except UserError as error:
        raise UserError(unmirrored_text(error.cause, context.scratch), error.remedy) from None


def _read_file(path: Path, context: ReadContext) -> Proposals:
    if archive := archive_kind(path):
        yield from zip(repeat(Origin(path, archive)), read_archive(path, archive, context))
        return
    is_empty_stand_in = is_mirrored(path) and has_audio_suffix(path.name)
    if (kind := Format.AUDIO if is_empty_stand_in else recognise(path, context, was_named=True)) is None:
        raise unrecognised(path, context)
    root, origin = os.path.dirname(os.path.abspath(path)), Origin(path, kind)
    for cut in [unnamed_cut(os.path.abspath(path))] if kind is Format.AUDIO else read_manifest(path, kind, context):
        if cut.text_source is None:
            add_text_beside(cut, context)
        if cut.split is None and split_of(path.name) != "train":
            cut.split = split_of_folder(folder_of(cut.audio), root)
        yield origin, cut


@dataclass
class _Folder:
    path: Path
    is_described: bool  # Manifests here or above list the whole corpus, so audio that they omit is left out.
    manifests: list[Origin] = field(default_factory=list)
    audio_without_suffix: list[str] = field(default_factory=list)
    other_text: list[str] = field(default_factory=list)
    has_sidecars: bool = False
    archives: list[tuple[str, Archive]] = field(default_factory=list)


class CorpusTree:
    """Reads the manifests first, and then the audio that they do not list."""

    def __init__(self, root: Path, context: ReadContext, reads_text: bool = True) -> None:
        self._given, self._root, self._context = root, Path(os.path.abspath(root)), context
        self._reads_text = reads_text
        self._folders: list[_Folder] = []
        self._survey(self._root, False, set())
        sets = [each for folder in self._folders for each in folder.manifests if each.format not in _TABLES]
        if len(sets) > 1 and context.settings.corpus_splits and not any(is_held_out(each.split) for each in sets):
            for each in (each for each in sets if each.split is None):
                context.note("merged with the others, as its name is not train, dev or test", each.path)

    def audio_files(self) -> Iterator[tuple[Path, str]]:
        return ((folder.path, name) for folder in self._folders for name in self._audio_names(folder))

    def read(self) -> Proposals:
        # Deeper lists are nearer to their audio, so they take precedence.
        with_text = sorted((each for each in self._folders if each.other_text), key=lambda each: -len(each.path.parts))
        with DiskDict[str]() as texts:
            index = TranscriptIndex(self._root, self.audio_files() if with_text else (), texts, self._context)
            for folder in with_text:
                for name in folder.other_text:
                    index.add(folder.path / name, folder.has_sidecars)
            for origin, cut in self._cuts():
                if cut.text_source is None:
                    add_text_beside(cut, self._context)
                index.fill(cut)
                cut.split = cut.split or self._split_by_path(origin, cut)
                if origin.format == Format.AUDIO and (target := self._link_target(cut.audio)):
                    # As the link's folder is then a source of its own, merging keeps one cut of the file.
                    self._context.ledger.record(Item.AUDIO, cut.audio, Reason.REPEATED)
                    origin, cut.audio = Origin(Path(cut.audio).parent, Format.AUDIO), target
                yield origin, cut
        yield from self._archive_cuts()

    def _archive_cuts(self) -> Proposals:
        """A folder's shards are one source. A tar beside other audio is usually what that was unpacked from."""
        if not any(folder.archives for folder in self._folders):
            return
        has_other = any(
            folder.manifests or self._audio_names(folder) or Archive.SHAR in dict(folder.archives).values()
            for folder in self._folders
        )
        for folder in self._folders:
            for name, kind in folder.archives:
                if has_other and kind is not Archive.SHAR:
                    self._context.ledger.record(Item.TEXT_FILE, folder.path / name, Reason.ARCHIVE)
                    continue
                split = split_of_path((*folder.path.relative_to(self._root).parts, name))
                for cut in read_archive(folder.path / name, kind, self._context):
                    cut.split = split if is_held_out(split) else cut.split or split
                    yield Origin(folder.path, kind), cut

    def _link_target(self, audio: str) -> str | None:
        """The file of the same name elsewhere in the tree to which `audio` is a link, if it is one."""
        if os.path.islink(audio) and (target := Path(audio).resolve()).name == os.path.basename(audio):
            with suppress(ValueError):
                return str(self._root / target.relative_to(self._root.resolve()))
        return None

    def _split_by_path(self, origin: Origin, cut: Cut) -> str | None:
        """The manifest's path decides, unless it is a general one above split folders. Then the audio's path does."""
        root, folder, manifest = str(self._root), folder_of(cut.audio), str(origin.path)
        by_folder = split_of_folder(folder, root)
        is_above = folder.startswith(folder_of(manifest) + "/") and not split_of(origin.path.name)
        if split := (by_folder or origin.split) if is_above else (origin.split or by_folder):
            return split
        place = folder + "/" if origin.format == Format.AUDIO else manifest
        return "noise" if not cut.text and _NOISE.search(place.removeprefix(root)) else None

    def _cuts(self) -> Proposals:
        listed: set[int] = set()  # Hashes of the paths of files, and of folders whose other audio is left out.
        has_loose_audio = any(not each.is_described and self._audio_names(each) for each in self._folders)
        is_any_described = any(folder.is_described for folder in self._folders)
        for folder in self._folders:
            for origin in folder.manifests:
                takes_folders = folder.is_described or (is_any_described and origin.format not in _TABLES)
                for cut in read_manifest(origin.path, Format(origin.format), self._context):
                    for audio in cut.files() if has_loose_audio else ():
                        listed.add(hash(folder_of(audio) if takes_folders else audio))
                    yield origin, cut
        origin = Origin(self._given, Format.AUDIO)
        for folder in self._folders:
            names = self._audio_names(folder)
            cuts = [unnamed_cut(os.path.join(folder.path, name)) for name in names]
            stems, is_taken = Counter(cut.id for cut in cuts), folder.is_described or hash(str(folder.path)) in listed
            for name, cut in zip(names, cuts, strict=True):
                if is_taken or hash(cut.audio) in listed:
                    self._context.ledger.record(Item.AUDIO, cut.audio, Reason.UNLISTED)
                    continue
                if stems[cut.id] > 1:
                    cut.id = name
                    self._context.note("kept, though another file has the same name but for its extension", cut.audio)
                if (parts := _LIBRISPEECH_ID.fullmatch(cut.id)) and folder.path.parts[-2:] == parts.groups():
                    cut.speaker = parts[1]
                yield origin, cut

    def _survey(self, path: Path, is_described: bool, visited: set[tuple[Path, str]]) -> None:
        # A linked folder is read once for each split that leads to it, and a link to a parent never.
        key = path.resolve(), split_of_path(path.relative_to(self._root).parts) or "train"
        if key in visited or (path != self._root and path.parent.resolve().is_relative_to(key[0])):
            return
        visited.add(key)
        names, subfolders = self._listing(path)
        self._folders.append(folder := _Folder(path, is_described))
        if self._reads_text:
            self._choose_manifests(folder, self._sort_files(folder, _take_archives(folder, names)))
        for name in subfolders:
            self._survey(path / name, folder.is_described, visited)

    def _listing(self, folder: Path) -> tuple[list[str], list[str]]:
        """The names of its files and of its folders. What an earlier run wrote among the corpus is not part of it."""
        is_output = os.path.realpath(folder) == os.path.realpath(self._context.settings.manifest_dir)
        own = {STORED_AUDIO_FOLDER} if is_output else set()
        if (folder / RECORD_FILE).exists():
            cuts = folder.glob("cuts_*.jsonl.gz") if is_output or folder != self._root else ()
            own = {*WRITTEN_BESIDE_CUTS, *(path.name for path in cuts)}
        with os.scandir(folder) as listing:
            entries = sorted((e.name, e.is_dir()) for e in listing if not _JUNK.match(e.name) and e.name not in own)
        return [name for name, is_dir in entries if not is_dir], [name for name, is_dir in entries if is_dir]

    def _audio_names(self, folder: _Folder) -> list[str]:
        return [*filter(has_audio_suffix, self._listing(folder.path)[0]), *folder.audio_without_suffix]

    def _sort_files(self, folder: _Folder, names: list[str]) -> list[Origin]:
        """Sort the files that are not named as audio. Returns the manifests."""
        stems = {file_stem(name).casefold() for name in names if has_audio_suffix(name)}
        manifests, misses, parts = [], 0, folder.path.relative_to(self._root).parts
        text_suffixes: dict[str, bool] = {}  # Only the first file with each extension is opened.
        for name in names:
            if has_audio_suffix(name) or not (path := folder.path / name).is_file():
                continue
            is_table, split = bool(_TABLE_SUFFIX.search(name)), split_of_path((*parts, name))
            is_sidecar = not is_table and not stems.isdisjoint(accumulate(name.casefold().split("."), "{}.{}".format))
            is_wanted = not is_sidecar and (not folder.is_described or is_held_out(split))
            is_opened = is_wanted and (misses < _MAX_UNKNOWN_FILES or is_table)
            kind = found_format(path, self._context) if is_opened and not name.lower().endswith(_NO_MANIFESTS) else None
            folder.has_sidecars |= is_sidecar
            misses += is_opened and kind is None
            if kind is Format.AUDIO:
                folder.audio_without_suffix.append(name)
                continue
            if (suffix := path.suffix or name) not in text_suffixes:
                text_suffixes[suffix] = may_hold_text(path)
            if kind or text_suffixes[suffix]:
                unread = _why_unread(name, stems)
                self._context.ledger.record(Item.TEXT_FILE, path, Reason.OTHER_MANIFEST if kind else unread)
                if kind in _PRECEDENCE:
                    manifests.append(Origin(path, kind, split))
                elif unread is not Reason.DOCUMENT and (is_opened or (is_wanted and name.endswith(SIDECAR_SUFFIXES))):
                    folder.other_text.append(name)
        return manifests

    def _choose_manifests(self, folder: _Folder, found: list[Origin]) -> None:
        wanted = [each for each in found if each.path.name not in _COMMON_VOICE_EXTRAS]
        names_train = any(split_of(each.path.name) == "train" for each in wanted)
        if not self._context.settings.corpus_splits:
            found = wanted = [each._replace(split=None) for each in wanted]
        elif names_train:  # Any other manifest, such as `all.csv`, mixes the splits.
            wanted = [each for each in wanted if split_of(each.path.name)]
        by_rank = sorted(wanted, key=lambda each: -_PRECEDENCE[each.format])
        best = {each.split or "train": _PRECEDENCE[each.format] for each in by_rank}
        folder.manifests += [each for each in wanted if _PRECEDENCE[each.format] == best[each.split or "train"]]
        if any(each.format not in _TABLES for each in folder.manifests):
            # Those readers open their own companions, such as Kaldi's `text`, so only lists of held-out clips are kept.
            lists = (name for name in folder.other_text if not name.lower().endswith(_NO_MANIFESTS))
            folder.other_text = [name for name in lists if is_held_out(split_of(name))]
        # A table on its own often covers only part of the audio around it.
        is_partial = all(each.format in _TABLES for each in found) and len(folder.manifests) == len(found)
        is_partial &= not (names_train and any(is_test(each.split) for each in found))
        folder.is_described |= not is_partial and any(not is_held_out(each.split) for each in folder.manifests)


def _take_archives(folder: _Folder, names: list[str]) -> list[str]:
    """Returns the names of the other files."""
    shards = find_shards(names)
    folder.archives = [(shard.get("cuts") or shard["recording"], Archive.SHAR) for shard in shards]
    in_shards = {name for shard in shards for name in shard.values()}
    kinds = {name: archive_by_name(name) for name in names if name not in in_shards}
    folder.archives += [(name, kind) for name, kind in kinds.items() if kind]
    return [name for name, kind in kinds.items() if kind is None]


def _why_unread(name: str, audio_stems: set[str]) -> Reason:
    if name.lower().endswith(SIDECAR_SUFFIXES) and file_stem(name).casefold() in audio_stems:
        return Reason.SIDECAR
    if _DOCUMENT.match(name):
        return Reason.DOCUMENT
    return Reason.UNREAD_SPLIT if is_held_out(split_of(name)) or "split" in name.lower() else Reason.UNRECOGNISED
