"""Transcripts that lie among the audio: a file for each clip, or lists with a line for each."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from manifests.disk_dict import DiskDict
from manifests.ledger import Item, Reason
from manifests.readers.columns import find_roles, is_audio_path
from manifests.readers.context import ReadContext
from manifests.readers.sidecars import SIDECAR_SUFFIXES, read_sidecar, spoken_words
from manifests.readers.table_rows import DELIMITERS, Row, delimited_rows, text_column
from manifests.splits import is_held_out, split_of, split_of_path
from zipssl.data.cut import Cut, clean_text, file_stem, has_audio_suffix, where
from zipssl.data.locate import fold_name
from zipssl.errors import UserError
from zipssl.messages import say

_SURE_NAME = re.compile(r".*\.trans\.txt|(text|trans)(\.txt)?|.*transcri(pts?|ptions?)(\.txt)?", re.IGNORECASE)
_LIKELY_NAME = re.compile(r"trans(?!lat)|text|prompt|sentence|\bwords\b|\.trn|^(txt|lab)\b", re.IGNORECASE)
# Other things that corpora list by utterance.
_OTHER_NAME = re.compile(r"(?i)(?<![a-z])phon|lexic|pinyin|translat|align|[cst]tm$|(utt|spk)2|segments|speakers|info")
_METADATA_FOLDER = re.compile(r"trans|te?xt|prompt|sentence|word|lab|etc|doc|meta|annot|list|script|data|info", re.I)
_NUMBERED = re.compile(r"[a-z_-]{0,6}\d{1,4}")  # A clip's name that any speaker's folder may have.
_FESTIVAL_LINE = re.compile(r'\(\s*(?P<key>\S+)\s+"(?P<text>.*)"\s*\)')
_SPHINX_LINE = re.compile(r"(?P<text>.*)\((?P<key>[^\s()]+)\)")
_KALDI_LINE = re.compile(r"(?P<key>\S+?):?(?:\s+(?P<text>[^\s|][^\t]*))?")
_LINES_SAMPLED, _MAX_TITLE_ROWS = 2000, 10

_Line = tuple[int, str, str, str]  # (number, key, text, the value of a split column)


class TranscriptIndex:
    """Matches transcripts to the audio files under `root` by name. A name that could mean several is not guessed."""

    def __init__(self, root: Path, audio: Iterable[tuple[Path, str]], texts: DiskDict[str], context: ReadContext):
        self._root, self._context = root, context
        self._texts = texts  # a clip -> the place of its transcript, a NUL, and the transcript
        self.splits: dict[str, str] = {}  # a clip -> the held-out split whose list names it
        self._by_stem: dict[str, set[Path]] = {}  # the folders that have audio of that name
        self._by_name: dict[str, set[Path]] = {}  # the audio folders that have that name in their path
        for folder, name in audio:
            self._by_stem.setdefault(_stem(name), set()).add(folder)
        for folder in set().union(*self._by_stem.values()):
            for part in folder.relative_to(root).parts:
                self._by_name.setdefault(fold_name(part), set()).add(folder)
        self._below = lru_cache(64)(self._folders_below)

    def add(self, path: Path, lies_among_sidecars: bool) -> None:
        """Take in a text file, if it holds transcripts or a split's clips. A clip keeps its first transcript."""
        parts = path.relative_to(self._root).parts
        stem, suffix = re.split(r"(\.normalized\.txt|\.[^.]*|)$", path.name.lower(), maxsplit=1)[:2]
        is_in_text_folder = suffix in SIDECAR_SUFFIXES and any(map(_LIKELY_NAME.search, parts[:-1]))
        if is_in_text_folder and self._names_clip(stem):
            self._claim(path, 0, stem, read_sidecar(path, self._context), parts[:-1])
        elif self._is_list(path, parts):
            self._add_list(path, parts)
        elif is_in_text_folder or (lies_among_sidecars and suffix in SIDECAR_SUFFIXES):
            self._context.ledger.record(Item.TRANSCRIPT, self._context.read(path).path, Reason.NO_AUDIO)
        elif is_held_out(split := split_of(path.name)):  # Its columns are unknown, but the first may name its clips.
            with suppress(UserError):
                for _, line in self._context.file(path).lines():
                    if clip := self._claim(path, 0, re.split(r"[\s,;|]", line.strip())[0], None, parts[:-1]):
                        self.splits[clip] = str(split)

    def fill(self, cut: Cut) -> None:
        """Give the cut its split, and its transcript unless it already has a source for one."""
        folder, _, name = cut.audio.rpartition("/")
        clip = f"{folder}/{_stem(name)}"
        cut.split = cut.split or self.splits.get(clip)
        if found := self._by_stem and self._texts.take(clip):
            place, _, text = found[0].partition("\0")
            if cut.text_source is None:
                cut.text, cut.text_source = spoken_words(text, cut.audio), place
            elif cut.text:
                self._overrule(place, text, cut.text)

    def _names_clip(self, key: str) -> bool:
        return _stem(key) in self._by_stem and (is_audio_path(key) or not has_audio_suffix(key))

    def _is_list(self, path: Path, parts: tuple[str, ...]) -> bool:
        """A file with a usual name is a list. Any other must name clips, and hold what looks like sentences."""
        if _SURE_NAME.fullmatch(path.name) and not _OTHER_NAME.search(path.name.lower().partition("trans")[0]):
            return True
        with suppress(UserError):  # Not text in the corpus's encoding.
            lines = list(islice(self._lines(path), _LINES_SAMPLED))
            matched = [line for line in lines if self._names_clip(line[1])]
            if not (texts := [text for _, _, text, _ in matched if text]):
                return any(is_held_out(split_of(split) or split_of_path(parts)) for *_, split in matched)
            if _OTHER_NAME.search(path.name):
                return False
            if any(map(_LIKELY_NAME.search, parts)):
                return 2 * sum(any(map(str.isalpha, text)) for text in texts) > len(texts)
            sentences = {text for text in texts if (" " in text or not text.isascii()) and not re.search(r"\d", text)}
            return 2 * len(sentences) > len(texts) and 2 * len(matched) >= min(len(lines), len(self._by_stem))
        return False

    def _add_list(self, path: Path, parts: tuple[str, ...]) -> None:
        if not _SURE_NAME.fullmatch(self._context.read(path).path.name):
            say(f"{path}: a list of transcripts or clips")
        sample = list(islice(lines := self._lines(path), _LINES_SAMPLED))
        keys_have_folders = any(name in self._by_name for line in sample for name in _folder_names(line[1])[-1:])
        own_split = split_of_path(parts)
        hints = (*parts[:-1], path.name.partition(".")[0], own_split or "")
        for number, key, text, split in chain(sample, lines):
            if keys_have_folders and any(name not in self._by_name for name in _folder_names(key)[-1:]):
                key = ""  # Its folder is absent, so a file of its name in another is not meant.
            clip = self._claim(path, number, key, text, hints)
            if clip and is_held_out(named := split_of(split) or own_split):
                self.splits[clip] = str(named)
            elif not clip and not text:
                self._context.note("a list names a clip that matches no single audio file", where(path, number))

    def _claim(self, path: Path, line: int, key: str, text: str | None, hints: tuple[str, ...]) -> str | None:
        """The clip that `key` means. It lies below each audio folder that the key or the text file's path names."""
        folders = self._by_stem.get(_stem(key), set())
        if (below := self._below((*hints, *_folder_names(key)))) is not None:
            folders = folders & below
        is_common_name = _NUMBERED.fullmatch(_stem(key)) and not _folder_names(key)
        if text and is_common_name and any(map(self._is_absent_speaker, path.parts[len(self._root.parts) : -1])):
            folders = set()
        folders = {path.parent} if path.parent in folders else folders
        clip = f"{next(iter(folders))}/{_stem(key)}" if len(folders) == 1 else None
        if text:
            reason = Reason.UNUSED_AUDIO if clip else Reason.AMBIGUOUS if folders else Reason.NO_AUDIO
            self._context.ledger.record(Item.TRANSCRIPT, place := where(path, line), reason)
            if clip and (earlier := self._texts.add(clip, f"{place}\0{text}")):
                earlier_place, _, earlier_text = earlier[0].partition("\0")
                if earlier_place.startswith(f"{path}, line") and earlier_text != text:
                    raise UserError(f"{place}: {key} already has another transcript.", "Keep one of the two.")
                self._overrule(place, text, earlier_text)
        return clip

    def _is_absent_speaker(self, name: str) -> bool:
        """Whether a text file's folder, such as `txt/anna`, is named after neither an audio folder nor metadata."""
        return fold_name(name) not in self._by_name and not _METADATA_FOLDER.search(name)

    def _overrule(self, place: str, text: str, kept: str) -> None:
        reason = Reason.REPEATED if clean_text(text) == clean_text(kept) else Reason.OVERRULED
        self._context.ledger.record(Item.TRANSCRIPT, place, reason)

    def _folders_below(self, names: tuple[str, ...]) -> set[Path] | None:
        known = [self._by_name[name] for name in map(fold_name, names) if name in self._by_name]
        return set.intersection(*sorted(known, key=len)) if known else None

    def _lines(self, path: Path) -> Iterator[_Line]:
        """The rows of a table with a header, or else each line in whichever form gives the name of a clip."""
        file = self._context.file(path)
        head = file.head()
        delimiters = [delimiter for delimiter in DELIMITERS if delimiter in head]

        def rows_by(delimiter: str) -> Iterator[Row]:
            return delimited_rows(file.lines(), delimiter, self._names_clip)

        for delimiter in delimiters:
            rows = rows_by(delimiter)
            for _, header in islice(rows, _MAX_TITLE_ROWS):
                roles = find_roles(header, self._context.columns)
                if not (keys := roles.get("path") or roles.get("id")) or not roles.keys() & {"text", "split"}:
                    continue
                for number, cells in rows:
                    places = (keys, roles.get("text", ()), roles.get("split", ()))
                    key, text, split = (cells[at[0]].strip() if at and at[0] < len(cells) else "" for at in places)
                    yield number, key, text, split
                return
        for delimiter in (each for each in delimiters if each in "\t|"):
            sample = [cells for _, cells in islice(rows_by(delimiter), _LINES_SAMPLED)]
            if set(map(len, sample)) == {3} and (place := text_column(sample, 0)):
                for number, cells in rows_by(delimiter):
                    yield number, cells[0].strip(), "".join(cells[place : place + 1]).strip(), ""
                return
        for number, line in file.lines():
            if not (line := line.strip()).startswith("# "):
                readings = (each for each in _readings(line) if self._names_clip(each[0]))
                key, text = next(readings, ("", line if len(line.split()) > 1 else ""))
                is_split = not _SURE_NAME.fullmatch(path.name) and "split" in path.name.lower() and split_of(text)
                yield (number, key, "", text) if is_split else (number, key, text, "")


def _readings(line: str) -> Iterator[tuple[str, str]]:
    """The ways to read a line as (key, text). One with further columns has none, as any of them may be the text."""
    for form in (_KALDI_LINE, _FESTIVAL_LINE, _SPHINX_LINE):
        if match := form.fullmatch(line):
            yield match["key"], (match["text"] or "").strip()
    for delimiter in DELIMITERS:
        for _, cells in delimited_rows([(0, line)], delimiter, has_audio_suffix):
            if len(filled := list(filter(None, map(str.strip, cells)))) == 2:
                yield from ((filled[0], filled[1]), (filled[1], filled[0]))
    yield line.partition(":")[::2]


@lru_cache(64)
def _stem(key: str) -> str:
    return fold_name(file_stem(key) if has_audio_suffix(key) else re.split(r"[/\\]", key)[-1])


def _folder_names(key: str) -> list[str]:
    return [name for name in re.split(r"[/\\]", fold_name(key))[:-1] if name.strip(".")]
