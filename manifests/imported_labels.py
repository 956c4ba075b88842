"""Carry cluster labels that came with a corpus (icefall's `custom.kmeans`, fairseq's `.km`) into the label store."""

import os
import tempfile
from pathlib import Path

import numpy as np

from zipssl.audio.io import to_samples
from zipssl.data.corpus import Corpus
from zipssl.data.cut import Cut, hash_text
from zipssl.data.labels.header import LENGTH_TOLERANCE_FRAMES, RATES_HZ, LabelHeader
from zipssl.data.labels.shard import LABEL_TYPE, MAX_CLASSES
from zipssl.data.labels.store import write_labels
from zipssl.data.sorting import DiskTable, disk_array
from zipssl.errors import UserError
from zipssl.messages import warn

_HASH_PREFIX = "imported-"
_REMEDY = "Correct the labels, or pass --import-labels 0 and make new ones with `python -m ssl.kmeans`."


def nearest_rate_hz(cut: Cut) -> int:
    count = len((cut.labels or "").split())
    return min(RATES_HZ, key=lambda rate: abs(count - rate * (cut.duration_s or 0.0)))


class LabelReader:
    """Parses the labels of one cut after another, and holds them all to one rate."""

    def __init__(self, rates_hz: tuple[int, ...] = RATES_HZ) -> None:
        self.rates_hz = rates_hz  # Those that fit every cut so far: a very short one fits both.

    def read(self, cut: Cut) -> np.ndarray:
        assert cut.labels is not None and cut.duration_s is not None
        try:
            labels = np.array(cut.labels.split(), np.int64)
        except (ValueError, OverflowError):
            raise UserError(f"the labels of cut {cut.id} are not whole numbers.", _REMEDY) from None
        if len(labels) and not 0 <= labels.min() <= labels.max() < MAX_CLASSES:
            raise UserError(f"cut {cut.id} has a label outside 0 to {MAX_CLASSES - 1}.", _REMEDY)
        duration_s = to_samples(cut.duration_s) / to_samples(1)
        rates = [rate for rate in self.rates_hz if abs(len(labels) - duration_s * rate) <= LENGTH_TOLERANCE_FRAMES]
        if not rates:
            needed = " or ".join(f"{round(duration_s * rate)} at {rate} Hz" for rate in self.rates_hz)
            raise UserError(
                f"cut {cut.id} has {len(labels)} labels, but its {duration_s:.2f} s need {needed}.", _REMEDY
            )
        self.rates_hz = tuple(rates)
        return labels.astype(LABEL_TYPE)


class ImportedLabels:
    """Gathers labels while the cuts are written, so that faulty ones stop the run before it replaces anything."""

    def __init__(self, folder: Path, splits: tuple[str, ...]) -> None:
        self.num_cuts = 0
        self._folder = folder
        self._reader = LabelReader()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by __exit__)
        self._places = {split: DiskTable(folder, "num_samples", "id_hash", "offset", "size") for split in splits}
        self._highest = self._digest = self._size = 0

    def __enter__(self) -> "ImportedLabels":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        for table in self._places.values():
            table.__exit__()

    def add(self, split: str, cut: Cut) -> None:
        labels = self._reader.read(cut)
        size = self._file.write(labels.tobytes())
        self._places[split].append(to_samples(cut.duration_s or 0.0), hash_text(cut.id), self._size, size)
        self._size += size
        self._highest = max(self._highest, int(labels.max(initial=0)))
        self._digest += hash_text(f"{cut.id} {labels.tobytes().hex()}")  # A sum, so that the order does not matter.
        self.num_cuts += 1

    def store(self, label_dir: Path, corpora: dict[str, Corpus]) -> dict[str, int] | None:
        """Returns the rate and the number of classes, or None if the labels were not stored."""
        total = sum(map(len, corpora.values()))
        if self.num_cuts < total:
            warn(f"only {self.num_cuts:,} of {total:,} cuts came with labels, so none were imported")
            return None
        existing = LabelHeader.read(label_dir / "train")
        if existing and not existing.codebook_hash.startswith(_HASH_PREFIX):
            warn(f"the corpus's own labels were not imported: {label_dir} has others. Delete it to import them")
            return None
        self._file.flush()
        for split, corpus in corpora.items():
            self._store_split(label_dir, split, corpus)
        return {"rate_hz": self._reader.rates_hz[0], "num_classes": self._highest + 1}

    def _store_split(self, label_dir: Path, split: str, corpus: Corpus) -> None:
        places = disk_array(self._folder, 2 * len(corpus), np.int64).reshape(-1, 2)
        first = 0
        for rows in self._places[split].sorted_blocks():  # The order of the corpus's rows.
            places[first : first + len(rows)] = np.stack([rows["size"], rows["offset"]], axis=1)
            first += len(rows)
        write_labels(
            label_dir,
            split,
            corpus,
            lambda row: np.frombuffer(os.pread(self._file.fileno(), *places[row].tolist()), LABEL_TYPE),
            rate_hz=self._reader.rates_hz[0],
            num_classes=self._highest + 1,
            codebook_hash=f"{_HASH_PREFIX}{self._digest % 2**64:016x}",
        )
