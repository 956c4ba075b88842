"""The cuts that a table's rows or JSON objects describe."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from manifests.ledger import Item, Reason
from manifests.mirror import unmirrored
from manifests.readers.columns import TIME_ROLES, TimeParser, find_roles, normalise_name, parse_count
from manifests.readers.context import ReadContext
from manifests.readers.sidecars import read_sidecar, spoken_words
from manifests.splits import are_splits, is_held_out, split_of, split_of_value
from zipssl.audio.io import probe_audio
from zipssl.data.cut import Cut, clean_text, unnamed_cut, where
from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile
from zipssl.errors import AudioError

_TEXT_PATH = re.compile(r"[^\n]{1,1000}\.(txt|lab|trn|wrd|text|srt|vtt)", re.IGNORECASE)
_ENTRIES_SAMPLED = 200
_NO_TEXT = "no transcript column was recognised (name it with --columns text=NAME)"
_UNUSED_SPLIT = "not held out, though a column may name its split (if so, pass --columns split=NAME)"
_SIDES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}
_FALSE = ("", "-", "0", "0.0", "false", "f", "no", "n", "nan", "none", "null")
_MIN_SAMPLES = 400  # Fewer are too short for a cut, so such a span is in seconds.
_MIN_RATE = 2000  # Spares opening the audio for times such as 1.250, which also read as whole numbers.


class Entry(NamedTuple):
    line: int
    cells: dict[str, str]  # by the name of their column or key
    names: dict[str, str]  # of each role


def read_entries(entries: Iterator[Entry], file: TextFile, context: ReadContext) -> Iterator[Cut]:
    reader, sample = _RowReader(file, context), list(islice(entries, _ENTRIES_SAMPLED))
    spare: dict[str, set[str]] = {}  # the values of each column that has no role
    for _, cells, names in sample:
        for name in (name for name in cells if name not in names.values()):
            spare.setdefault(name, set()).update(filter(None, [cells[name].strip()]))
    shown: dict[str, str] = {}  # Two roles show in their values, whatever their column is called.
    for name, values in spare.items():
        if values and all(map(_TEXT_PATH.fullmatch, values)):
            shown.setdefault("text", name)
        elif are_splits(values):
            shown.setdefault("split", name)
    unknown = [name for name in spare if not find_roles([name], context.columns) and name not in shown.values()]
    text_name = None
    for line, cells, named in chain(sample, entries):
        names = shown | named
        text_name = names.get("text", text_name)
        for name in () if "split" in names else unknown:
            if is_held_out(split_of_value(cells.get(name, ""))):
                context.note(_UNUSED_SPLIT, f"{name} is {cells[name]} in {where(file.path, line)}")
        yield reader.cut({role: cells[name] for role, name in names.items() if name in cells}, names, line)
    if text_name and normalise_name(text_name) == "label":  # It may be a class, beside a column of sentences.
        text_name, unknown = None, [name for name in unknown if any(" " in value for value in spare[name])]
    if unknown and not text_name:
        context.note(_NO_TEXT, f"{file.path} has {', '.join(unknown[:8])}")


def parse_channel(value: str, audio: str, locator: AudioLocator) -> int | None:
    """A small number, or a side of a stereo file. Corpora scraped from video name the uploader in this column."""
    value = value.strip().lower()
    with suppress(AudioError):
        if value in _SIDES and probe_audio(unmirrored(locator.find(audio))).num_channels == 2:
            return _SIDES[value]
    return int(value) if re.fullmatch(r"\d\d?", value) else None


class _RowReader:
    def __init__(self, file: TextFile, context: ReadContext) -> None:
        self._file, self._context = file, context
        self._times = TimeParser(file)
        self._audio, self._texts = context.locator(file.path), context.locator(file.path)
        self._probe = lru_cache(64)(lambda audio: probe_audio(unmirrored(self._audio.find(audio))))
        self._channel = lru_cache(64)(partial(parse_channel, locator=self._audio))
        self._counts_samples = False  # Once a row shows it, it holds for the rest.

    def cut(self, row: Mapping[str, str], names: Mapping[str, str], line: int) -> Cut:
        """`row` holds each role's value, and `names` what the file calls it."""
        if not (audio := row.get("path", "").strip()):
            raise self._file.error(line, "no audio file is named.", "Give its path, or remove the entry.")
        cut = unnamed_cut(audio, *self._span_s(audio, row, names, line), self._channel(row.get("channel", ""), audio))
        if audio.endswith("|"):
            cut.id, cut.audio, cut.is_command = f"{self._file.path.stem}-{line}", audio[:-1].strip(), True
        if name := row.get("id", "").strip():
            cut.id, cut.id_is_given = name, True
        cut.speaker, cut.line = clean_text(row.get("speaker")), line
        cut.language = clean_text(row.get("language"))
        if names.keys() & {"text", "start", "end"}:  # Otherwise a text file beside the audio may serve.
            self._add_text(cut, row.get("text", "").strip())
        split, column = row.get("split", "").strip(), normalise_name(names.get("split", ""))
        if column in ("istest", "istrain"):
            cut.split = "test" if (split.lower() in _FALSE) == (column == "istrain") else None
        elif split:
            cut.split = split_of(split)
            if cut.split is None:
                self._context.note("a split that is not train, dev or test is ignored", f"{split} in {self._file.path}")
        return cut

    def _add_text(self, cut: Cut, text: str) -> None:
        cut.text_source, is_path = f"{where(self._file.path, cut.line)}, {cut.id}", _TEXT_PATH.fullmatch(text)
        if is_path and os.path.isfile(path := self._texts.find(text)):
            cut.text = spoken_words(read_sidecar(Path(path), self._context), self._audio.find(cut.audio))
            cut.text_source = path
        elif is_path and (" " not in text or re.search(r"[/\\]", text)):
            self._context.ledger.record(Item.TRANSCRIPT, f"{cut.text_source}, {text}", Reason.NO_FILE)
        else:
            cut.text = clean_text(text)

    def _span_s(
        self, audio: str, row: Mapping[str, str], names: Mapping[str, str], line: int
    ) -> tuple[float, float | None]:
        """(start, duration)."""
        times: dict[str, float | None] = {}
        with suppress(AudioError):  # Measuring reports it.
            self._counts_samples = self._counts_samples or self._shows_samples(audio, row)
            for role in filter(row.__contains__, TIME_ROLES):
                is_in_samples = "sample" in names[role].lower() or (self._counts_samples and role != "duration")
                if is_in_samples and (count := parse_count(row[role])) is not None:
                    times[role] = round(count / self._probe(audio).sample_rate, 8)
                else:
                    times[role] = self._times.seconds(row[role], names[role], line)
        start_s, end_s = times.get("start") or 0.0, times.get("end")
        if end_s is not None and end_s <= start_s:
            cause = f"the end ({end_s:g} s) is not after the start ({start_s:g} s)."
            raise self._file.error(line, cause, "Correct the times, or remove the entry.")
        return start_s, times.get("duration") or None if end_s is None else round(end_s - start_s, 8)

    def _shows_samples(self, audio: str, row: Mapping[str, str]) -> bool:
        """SpeechBrain's times count samples without saying so: they match the duration, or are too large for ms."""
        start, end = (parse_count(row.get(role, "")) for role in ("start", "end"))
        if start is None or end is None or end - start < _MIN_SAMPLES:
            return False
        with suppress(ValueError, ZeroDivisionError):
            rate = (end - start) / float(row.get("duration", "").replace(",", "."))
            if rate > _MIN_RATE and math.isclose(rate, self._probe(audio).sample_rate, rel_tol=0.1):
                return True
        info = self._probe(audio) if row["end"].strip().removesuffix(".0").isdigit() else None
        return info is not None and 1000 * (info.duration_s + 1) < end <= info.num_samples + info.sample_rate
