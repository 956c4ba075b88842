"""Carry cluster labels that came with a corpus (icefall's `custom.kmeans`, fairseq's `.km`) into the label store."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from manifests.disk_dict import DiskDict
from zipssl.audio.io import to_samples
from zipssl.data.corpus import Corpus
from zipssl.data.cut import Cut, hash_text
from zipssl.data.labels.header import LENGTH_TOLERANCE_FRAMES, RATES_HZ, LabelHeader
from zipssl.data.labels.shard import LABEL_TYPE, MAX_CLASSES
from zipssl.data.labels.store import write_labels
from zipssl.errors import UserError
from zipssl.messages import format_count, warn

_HASH_PREFIX = "imported-"
_REMEDY = "Correct the labels, or pass --import-labels 0 and make new ones with `python -m ssl.kmeans`."


def nearest_rate_hz(cut: Cut) -> int:
    count = len((cut.labels or "").split())
    return min(RATES_HZ, key=lambda rate: abs(count - rate * (cut.duration_s or 0.0)))


def parse_labels(cut: Cut, rates_hz: Sequence[int]) -> tuple[np.ndarray, list[int]]:
    """The cut's labels, and those of `rates_hz` that fit their number. A very short cut fits several."""
    assert cut.labels is not None and cut.duration_s is not None
    try:
        labels = np.array(cut.labels.split(), np.int64)
    except (ValueError, OverflowError):
        raise UserError(f"the labels of cut {cut.id} are not whole numbers.", _REMEDY) from None
    if len(labels) and not 0 <= labels.min() <= labels.max() < MAX_CLASSES:
        raise UserError(f"cut {cut.id} has a label outside 0 to {MAX_CLASSES - 1}.", _REMEDY)
    duration_s = to_samples(cut.duration_s) / to_samples(1)
    fitting = [rate for rate in rates_hz if abs(len(labels) - duration_s * rate) <= LENGTH_TOLERANCE_FRAMES]
    if not fitting:
        needed = " or ".join(f"{round(duration_s * rate)} at {rate} Hz" for rate in rates_hz)
        count = format_count(len(labels), "label")
        raise UserError(f"cut {cut.id} has {count}, but its {duration_s:.2f} s need {needed}.", _REMEDY)
    return labels.astype(LABEL_TYPE), fitting


class ImportedLabels:
    """Gathers labels while the cuts are written, so that faulty ones stop the run before it replaces anything."""

    def __init__(self, store: DiskDict[bytes]) -> None:
        self.num_cuts = 0
        self._store = store
        self._rates_hz = list(RATES_HZ)  # those that fit every cut so far
        self._num_classes = self._digest = 0

    def add(self, split: str, cut: Cut) -> None:
        labels, self._rates_hz = parse_labels(cut, self._rates_hz)
        self._store.add(f"{split} {cut.id}", labels.tobytes())
        self._num_classes = max(self._num_classes, int(labels.max(initial=0)) + 1)
        self._digest += hash_text(f"{cut.id} {labels.tobytes().hex()}")  # a sum, so that the order does not matter
        self.num_cuts += 1

    def write(self, label_dir: Path, corpora: dict[str, Corpus]) -> dict[str, int] | None:
        """Returns the rate and the number of classes, or None if the labels were not written."""
        total = sum(map(len, corpora.values()))
        if self.num_cuts < total:
            warn(f"only {self.num_cuts:,} of {total:,} cuts came with labels, so none were imported")
            return None
        existing = LabelHeader.read(label_dir / "train")
        if existing and not existing.codebook_hash.startswith(_HASH_PREFIX):
            warn(f"the corpus's own labels were not imported: {label_dir} has others. Delete it to import them")
            return None
        sizes = {"rate_hz": self._rates_hz[0], "num_classes": self._num_classes}
        codebook_hash = f"{_HASH_PREFIX}{self._digest % 2**64:016x}"
        for split, corpus in corpora.items():
            write_labels(label_dir, split, corpus, self._reader(split, corpus), codebook_hash=codebook_hash, **sizes)
        return sizes

    def _reader(self, split: str, corpus: Corpus) -> Callable[[int], np.ndarray]:
        return lambda row: np.frombuffer((self._store.take(f"{split} {corpus.cut_id(row)}") or [b""])[0], LABEL_TYPE)
