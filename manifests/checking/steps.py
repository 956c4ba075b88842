"""The steps of `manifests.check`. It streams the cuts, and no fault stops it from looking for the next."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from manifests.checking.faults import AudioInspector, Fault, supervision_faults
from manifests.imported_labels import LabelReader, nearest_rate_hz
from manifests.output import cuts_writer
from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.data.cut import CommandRefused, Cut, hash_text, where
from zipssl.data.json_files import entries
from zipssl.data.labels.store import LabelStore
from zipssl.data.lhotse_format import Entry, parse_entry, to_cut
from zipssl.data.locate import AudioLocator
from zipssl.data.sorting import DiskTable, disk_array
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.messages import progress
from zipssl.paths import labels_in

if TYPE_CHECKING:
    from manifests.check import CheckSettings

_BATCH_CUTS = 512
_QUANTILES = {"p5": 0.05, "median": 0.5, "p95": 0.95, "p99": 0.99}


def check(settings: "CheckSettings") -> dict[str, Any]:
    paths = _cuts_files(settings)
    checker = _Checker(settings)
    # Dev comes first, so that a shared recording is train's fault, and the clean copy keeps the dev set.
    figures = {split: checker.check_file(split, paths[split]) for split in reversed(paths)}
    return {
        "num_faults": checker.counts.total(),
        "counts": dict(checker.counts),
        "faults": checker.listed,
        "splits": {split: figures[split] for split in paths},
        "clean_dir": settings.clean_dir,
    }


def _cuts_files(settings: "CheckSettings") -> dict[str, Path]:
    if settings.cuts:
        paths = {"cuts": settings.cuts}
    else:
        paths = {split: cuts_path_of(settings.manifest_dir, split) for split in ("train", "dev")}
    if not any(path.is_file() for path in paths.values()):
        raise UserError(
            f"There is nothing to check: {next(iter(paths.values()))} does not exist.",
            "Run `python -m manifests.prepare YOUR_CORPUS` first, or point --manifest-dir at its output.",
        )
    for path in paths.values():
        if settings.clean_dir and (copy := _copy_path(path, settings.clean_dir)).resolve() == path.resolve():
            raise UserError(f"The clean copy would replace {copy}.", "Give --clean-dir another folder.")
    return paths


def _copy_path(path: Path, clean_dir: Path) -> Path:
    return clean_dir / f"{path.name.partition('.')[0]}.jsonl.gz"


@dataclass
class _Line:
    number: int
    text: str
    entry: Entry | None = None
    cut: Cut | None = None
    faults: list[Fault] = field(default_factory=list)


class _Checker:
    def __init__(self, settings: "CheckSettings") -> None:
        self.counts: Counter[str] = Counter()
        self.listed: list[dict[str, Any]] = []
        self._settings = settings
        self._inspector = AudioInspector(settings.read_audio)
        self._dev_files: dict[tuple[int, int], str] = {}  # The id of a dev cut, by its file's device and inode.

    def check_file(self, split: str, path: Path) -> dict[str, Any]:
        file, locator, clean_dir = TextFile(path), AudioLocator(path), self._settings.clean_dir
        durations, num_sound = _Durations(), 0
        with cuts_writer(_copy_path(path, clean_dir)) if clean_dir else nullcontext() as copy:
            try:
                for line in progress(self._inspected(file, split), f"Checking {path.name}"):
                    for fault in line.faults:
                        self._report(fault, where(path, line.number), line.entry.id if line.entry else None)
                    if line.cut:
                        durations.add(line.cut)
                    if line.cut and not line.faults:
                        num_sound += 1
                        if copy:
                            copy.write(_relocated(line.text, locator))
                if not durations.centiseconds:
                    self._report(Fault("no cuts", "the file holds no usable cut."), str(path), None)
            except UserError as error:
                self._report(Fault("unreadable manifest", error.cause), str(path), None)
        return durations.figures() | {"sound_cuts": num_sound}

    def _report(self, fault: Fault, place: str, cut_id: object) -> None:
        self.counts[fault.kind] += 1
        if self.counts[fault.kind] <= self._settings.max_listed:
            message = fault.message.removeprefix(f"{place}: ")
            self.listed.append({"kind": fault.kind, "cut": cut_id, "place": place, "message": message})

    def _inspected(self, file: TextFile, split: str) -> Iterator[_Line]:
        lines = self._compared(file, split)
        with ThreadPoolExecutor(self._settings.num_workers) as pool:
            while True:
                batch: list[_Line] = []
                try:
                    batch.extend(islice(lines, _BATCH_CUTS))
                finally:  # What came before a break in the file is still checked.
                    yield from pool.map(self._with_audio_faults, batch)
                if not batch:
                    return

    def _with_audio_faults(self, line: _Line) -> _Line:
        if line.entry and line.cut:
            line.faults += self._inspector.faults(line.entry, line.cut)
        return line

    def _compared(self, file: TextFile, split: str) -> Iterator[_Line]:
        """The lines with the faults that need no audio."""
        first_lines, rate_hz = _survey(file)
        stored_label_faults = self._stored_label_faults(file.path, split)
        locator = AudioLocator(file.path)
        for place, line in enumerate(_parsed(file)):
            if line.entry and line.cut:
                cut, faults = line.cut, line.faults
                cut.audio = locator.find(cut.audio)
                if first_lines[place]:
                    faults.append(Fault("duplicate id", f"cut {cut.id} is already on line {first_lines[place]}."))
                faults += supervision_faults(line.entry, cut.duration_s or 0.0)
                faults += self._leak_faults(cut, split)
                if cut.id in stored_label_faults:
                    faults.append(stored_label_faults[cut.id])
                if cut.labels is not None:
                    try:
                        LabelReader((rate_hz,)).read(cut)
                    except UserError as error:
                        faults.append(Fault("wrong labels", error.cause))
            yield line

    def _leak_faults(self, cut: Cut, split: str) -> Iterator[Fault]:
        try:
            status = os.stat(cut.audio)
        except (OSError, ValueError):  # Reported as missing audio.
            return
        key = (status.st_dev, status.st_ino)
        if split == "dev":
            self._dev_files.setdefault(key, cut.id)
        elif key in self._dev_files:
            message = f"cut {cut.id} and dev cut {self._dev_files[key]} are both from {cut.audio}."
            yield Fault("recording in train and dev", message)

    def _stored_label_faults(self, path: Path, split: str) -> dict[str, Fault]:
        settings = self._settings
        label_dir = settings.label_dir or labels_in(settings.manifest_dir)
        if settings.cuts or not (settings.label_dir or (label_dir / split).exists()):
            return {}
        try:
            corpus = Corpus.open(path)
        except UserError:  # Labels cannot be matched to these cuts until their own faults are mended.
            return {}
        try:
            store = LabelStore.open(label_dir, split, corpus)
        except UserError as error:
            self._report(Fault("wrong labels", str(error)), str(label_dir), None)
            return {}
        faults = {}
        for row in range(len(corpus)):
            try:
                store.get(row)
            except UserError as error:
                faults[corpus.cut_id(row)] = Fault("wrong labels", error.cause)
        return faults


def _parsed(file: TextFile) -> Iterator[_Line]:
    for number, text in entries(file):
        line = _Line(number, text)
        try:
            line.entry = parse_entry(text, file, number)
            line.cut = to_cut(line.entry, file, number)
        except UserError as error:
            is_command = isinstance(error, CommandRefused)
            line.faults.append(Fault("command", str(error)) if is_command else Fault("invalid entry", error.cause))
        yield line


def _survey(file: TextFile) -> tuple[np.ndarray, int]:
    """For each entry, the line that first had its id, or 0; and the rate that most of the cuts' own labels have."""
    folder = Path(tempfile.gettempdir())
    rates: Counter[int] = Counter()
    with DiskTable(folder, "id", "place", "line") as ids:
        place = 0
        with suppress(UserError):  # The main pass meets it again, and reports it.
            for place, line in enumerate(_parsed(file)):
                if line.cut:
                    ids.append(hash_text(line.cut.id), place, line.number)
                    rates[nearest_rate_hz(line.cut)] += line.cut.labels is not None
        first_lines = disk_array(folder, place + 1, np.int64)
        for rows, leaders in ids.sorted_groups():
            first_lines[rows["place"]] = leaders["line"] * (rows["place"] != leaders["place"])
    return first_lines, max(rates, key=rates.__getitem__, default=0)


def _relocated(text: str, locator: AudioLocator) -> bytes:
    """The entry with all its fields, on one line, and with paths that hold from any folder."""
    entry = json.loads(text)
    for source in entry["recording"]["sources"]:
        source["source"] = locator.find(source["source"])
    return json.dumps(entry, ensure_ascii=False).encode() + b"\n"


class _Durations:
    def __init__(self) -> None:
        self.centiseconds: Counter[int] = Counter()
        self._total_s = self._transcribed_s = 0.0
        self._num_transcribed = 0

    def add(self, cut: Cut) -> None:
        duration_s = cut.duration_s or 0.0
        self.centiseconds[round(duration_s * 100)] += 1
        self._total_s += duration_s
        if cut.text:
            self._num_transcribed += 1
            self._transcribed_s += duration_s

    def figures(self) -> dict[str, Any]:
        count, spread = self.centiseconds.total(), {}
        if count:
            values, weights = np.array(list(self.centiseconds.items())).T
            quantiles = np.quantile(values / 100, list(_QUANTILES.values()), weights=weights, method="inverted_cdf")
            spread = {"min": values.min().item() / 100, **dict(zip(_QUANTILES, quantiles.tolist(), strict=True))}
            spread |= {"max": values.max().item() / 100, "mean": self._total_s / count}
        return {
            "cuts": count,
            "hours": self._total_s / 3600,
            "transcribed_cuts": self._num_transcribed,
            "transcribed_hours": self._transcribed_s / 3600,
            "duration_s": spread,
        }
