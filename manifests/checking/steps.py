"""The steps of `manifests.check`. It streams the cuts, and no fault stops it from looking for the next."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from manifests.checking.faults import Fault, audio_faults, supervision_faults
from manifests.disk_dict import DiskDict
from manifests.imported_labels import nearest_rate_hz, parse_labels
from manifests.leaks import HeldOutAudio
from manifests.output import cuts_writer
from manifests.results import CheckResult, SplitSize, count_cut, empty_split
from manifests.settings import CheckSettings
from manifests.threads import count_threads, map_in_threads
from zipssl.data.corpus import Corpus, cuts_path_of, find_test_sets
from zipssl.data.cut import CommandRefused, Cut, where
from zipssl.data.json_files import entries
from zipssl.data.labels.store import LabelStore
from zipssl.data.lhotse_format import LhotseCut, move_audio, parse_entry, to_cut
from zipssl.data.lhotse_sources import relocate
from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.messages import progress
from zipssl.paths import SPLITS, labels_in

_QUANTILES = {"min": 0, "p5": 0.05, "median": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}


@dataclass
class _Line:
    number: int  # 0 for a fault of the whole file
    text: str = ""
    entry: LhotseCut | None = None
    cut: Cut | None = None
    faults: list[Fault] = field(default_factory=list)


class Checker:
    def __init__(self, settings: CheckSettings) -> None:
        self._settings = settings
        self._counts: Counter[str] = Counter()
        self._listed: list[dict[str, str | int | None]] = []
        self._held_out = HeldOutAudio([], [])

    def run(self) -> CheckResult:
        settings = self._settings
        tests = find_test_sets(settings.manifest_dir)
        paths = {split: cuts_path_of(settings.manifest_dir, split) for split in SPLITS}
        paths = {} if tests and not any(path.exists() for path in paths.values()) else paths
        paths |= tests
        paths = {"cuts": settings.cuts} if settings.cuts else paths
        if not any(path.is_file() for path in paths.values()):
            raise UserError(
                f"There is nothing to check: {next(iter(paths.values()))} does not exist.",
                "Run `python -m manifests.prepare YOUR_CORPUS` first, or point --manifest-dir at its output.",
            )
        if "train" in paths:
            held_out = (cut for split, path in paths.items() if split != "train" for cut in _located_cuts(path, split))
            self._held_out = HeldOutAudio(held_out, _located_cuts(paths["train"], "train"))
        sizes = {split: self._check_file(split, paths[split]) for split in reversed(paths)}
        return CheckResult(
            num_faults=self._counts.total(),
            counts=dict(self._counts),
            faults=self._listed,
            splits={split: sizes[split] for split in paths},
            clean_dir=settings.clean_dir,
        )

    def _check_file(self, split: str, path: Path) -> SplitSize:
        clean_dir, locator = self._settings.clean_dir, AudioLocator(path)
        name = f"{path.name.partition('.')[0]}.jsonl.gz" if self._settings.cuts else path.name
        copy_path = clean_dir / name if clean_dir else None
        if copy_path and copy_path.resolve() == path.resolve():
            raise UserError(f"The clean copy would replace {copy_path}.", "Give --clean-dir another folder.")
        size, centiseconds, num_sound = empty_split(), Counter[int](), 0
        num_threads = count_threads(self._settings.num_workers)
        lines = map_in_threads(self._add_audio_faults, self._lines(TextFile(path), split), num_threads)
        with cuts_writer(copy_path) if copy_path else nullcontext() as copy:
            for line in progress(lines, f"Checking {path.name}"):
                for fault in line.faults:
                    self._report(fault, where(path, line.number), line.entry.id if line.entry else None)
                if line.cut and line.cut.duration_s:
                    count_cut(size, line.cut.duration_s, bool(line.cut.text))
                    centiseconds[round(line.cut.duration_s * 100)] += 1
                    num_sound += not line.faults
                    if copy and not line.faults:
                        copy.write(_with_absolute_paths(line.text, locator))
        size["duration_s"], size["sound_cuts"] = {}, num_sound
        if centiseconds:
            values, weights = np.array(list(centiseconds.items())).T
            quantiles = np.quantile(values / 100, list(_QUANTILES.values()), weights=weights, method="inverted_cdf")
            size["duration_s"] = dict(zip(_QUANTILES, quantiles.tolist(), strict=True))
            size["duration_s"]["mean"] = size["hours"] * 3600 / size["cuts"]
        return size

    def _report(self, fault: Fault, place: str, cut_id: str | int | None) -> None:
        self._counts[fault.kind] += 1
        if self._counts[fault.kind] <= self._settings.max_listed:
            message = fault.message.removeprefix(f"{place}: ")
            self._listed.append({"kind": fault.kind, "cut": cut_id, "place": place, "message": message})

    def _add_audio_faults(self, line: _Line) -> _Line:
        if line.entry and line.cut:
            line.faults += audio_faults(line.entry, line.cut, self._settings.read_audio)
        return line

    def _lines(self, file: TextFile, split: str) -> Iterator[_Line]:
        """The file's entries, with the faults that can be found without opening audio."""
        rates = Counter(nearest_rate_hz(line.cut) for line in _parse(file) if line.cut and line.cut.labels is not None)
        label_faults, locator = self._stored_label_faults(file.path, split), AudioLocator(file.path)
        with DiskDict[int]() as first_lines:
            for line in _parse(file):
                if line.entry and (cut := line.cut):
                    move_audio(cut, locator.find)
                    if first := first_lines.add(cut.id, line.number):
                        line.faults.append(Fault("duplicate id", f"cut {cut.id} is already on line {first[0]}."))
                    line.faults += [*supervision_faults(line.entry), *self._leak_faults(cut, split)]
                    if cut.id in label_faults:
                        line.faults.append(label_faults[cut.id])
                    if cut.labels is not None:
                        try:
                            parse_labels(cut, [rates.most_common(1)[0][0]])
                        except UserError as error:
                            line.faults.append(Fault("wrong labels", error.cause))
                yield line

    def _leak_faults(self, cut: Cut, split: str) -> Iterator[Fault]:
        """A shared recording is train's fault, so that the clean copy keeps dev and test whole."""
        for part, other in self._held_out.shared_with(cut)[:1] if split == "train" else ():
            files = part.audio if part.audio == other.audio else f"the same recording, {part.audio} and {other.audio}"
            message = f"cut {cut.id} and {other.split} cut {other.id} are both from {files}."
            yield Fault(f"recording in train and {'dev' if other.split == 'dev' else 'test'}", message)

    def _stored_label_faults(self, path: Path, split: str) -> dict[str, Fault]:
        settings = self._settings
        label_dir = settings.label_dir or labels_in(settings.manifest_dir)
        if split not in SPLITS or not (settings.label_dir or (label_dir / split).exists()):
            return {}
        corpus, faults = None, {}
        try:
            corpus = Corpus.open(path)
            store = LabelStore.open(label_dir, split, corpus)
        except UserError as error:
            if corpus:  # otherwise the cuts themselves are faulty, which is reported line by line
                self._report(Fault("wrong labels", str(error)), str(label_dir), None)
            return {}
        for row in range(len(corpus)):
            try:
                store.get(row)
            except UserError as error:
                faults[corpus.cut_id(row)] = Fault("wrong labels", error.cause)
        return faults


def _parse(file: TextFile) -> Iterator[_Line]:
    has_cuts = False
    try:
        for number, text in entries(file):
            line = _Line(number, text)
            try:
                line.entry = parse_entry(text, file, number)
                line.cut, has_cuts = to_cut(line.entry, text, file, number), True
            except CommandRefused as error:
                line.faults.append(Fault("command", str(error)))
            except UserError as error:
                line.faults.append(Fault("invalid entry", error.cause))
            yield line
        if not has_cuts:
            yield _Line(0, faults=[Fault("no cuts", "the file holds no usable cut.")])
    except UserError as error:
        yield _Line(0, faults=[Fault("unreadable manifest", error.cause)])


def _located_cuts(path: Path, split: str) -> Iterator[Cut]:
    locator = AudioLocator(path)
    for cut in filter(None, (line.cut for line in _parse(TextFile(path)))):
        move_audio(cut, locator.find)
        cut.split, cut.labels = split, None
        yield cut


def _with_absolute_paths(text: str, locator: AudioLocator) -> bytes:
    """The entry on one line, with all its fields."""
    return json.dumps(relocate(json.loads(text), locator.find), ensure_ascii=False).encode() + b"\n"
