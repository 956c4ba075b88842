"""`labels.json`, the header of a split's labels: their codebook and rate, and which cuts each shard holds."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.data.labels.shard import (
    FORMAT_VERSION,
    LABEL_TYPE,
    MAX_CLASSES,
    DamagedShardError,
    ShardFooter,
    map_shard,
    read_footer,
    write_shard_file,
)
from zipssl.data.utterances import total_duration_s
from zipssl.errors import UserError
from zipssl.files import PARTIAL_SUFFIX, check_version, file_lock, write_json
from zipssl.messages import format_count, format_duration

RATES_HZ = (50, 100)  # the rates that labels which came with a corpus may have
LENGTH_TOLERANCE_FRAMES = 5  # features without edge padding end up to three frames early
RELABEL = "Run `python -m ssl.kmeans --overwrite`, or give the --label-dir that belongs to these cuts"
SHARD_DURATION_S = 400  # the work that a killed worker loses; shards grow longer once there are MAX_SHARDS
MAX_SHARDS = 1024
CODEBOOK_NAME = "codebook.npz"
REPORT_NAME = "report.json"
_HEADER_NAME = "labels.json"


@dataclass(frozen=True)
class LabelHeader:
    """Shard s holds rows s, s + num_shards, ... of the corpus. Rows are sorted by length, so shards are even."""

    folder: Path = field(compare=False)
    codebook_hash: str
    rate_hz: int
    num_classes: int
    fingerprint: str
    num_cuts: int
    num_shards: int

    @classmethod
    def plan(cls, folder: Path, corpus: Corpus, rate_hz: int, num_classes: int, codebook_hash: str) -> "LabelHeader":
        """The corpus alone decides the shards, so any number of workers can finish what another number began."""
        if not 1 <= num_classes <= MAX_CLASSES:
            raise UserError(f"labels cannot have {num_classes} classes", f"Use 1 to {MAX_CLASSES}")
        num_shards = _count_shards(corpus)
        return cls(folder, codebook_hash, int(rate_hz), int(num_classes), corpus.fingerprint, len(corpus), num_shards)

    @classmethod
    def read(cls, folder: Path) -> "LabelHeader | None":
        path = folder / _HEADER_NAME
        if not path.exists():
            return None
        try:
            fields = dict(json.loads(path.read_bytes()))
            check_version(fields.pop("format_version", None), FORMAT_VERSION, path)
            return cls(folder, **fields)
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged", "Delete it, and repeat the labelling command") from error

    def save(self) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(self.folder / _HEADER_NAME, {"format_version": FORMAT_VERSION, **fields})

    def shard_path(self, shard: int) -> Path:
        return self.folder / f"shard-{shard:04d}.labels"

    def rows(self, shard: int) -> range:
        return range(shard, self.num_cuts, self.num_shards)

    def identity(self, shard: int) -> dict[str, str | int]:
        """The footer fields of a shard that belongs to this header."""
        names = ("codebook_hash", "rate_hz", "fingerprint", "num_shards")
        return {name: getattr(self, name) for name in names} | {"shard": shard}

    def owns(self, shard: int, footer: ShardFooter) -> bool:
        return all(getattr(footer, name) == value for name, value in self.identity(shard).items())

    def finished_footer(self, shard: int) -> ShardFooter | None:
        """None unless the shard exists, is complete, and belongs to this header."""
        try:
            footer = read_footer(self.shard_path(shard))
        except (FileNotFoundError, DamagedShardError):
            return None
        return footer if self.owns(shard, footer) else None

    def unlabelled_rows(self, footer: ShardFooter) -> NDArray[np.intp]:
        if not footer.num_skipped:
            return np.zeros(0, dtype=np.intp)
        offsets = map_shard(self.shard_path(footer.shard), footer.num_cuts, footer.num_labels).offsets
        return footer.shard + self.num_shards * np.flatnonzero(np.diff(offsets) == 0)

    def write_shard(self, shard: int, corpus: Corpus, labelled: Iterable[tuple[int, NDArray[np.integer]]]) -> None:
        """`labelled` yields the shard's rows in order, with their labels. A row that it leaves out gets none."""

        def cuts() -> Iterator[tuple[int, NDArray[np.integer]]]:
            remaining = iter(labelled)
            upcoming = next(remaining, None)
            for row in self.rows(shard):
                labels: NDArray[np.integer] = np.zeros(0, dtype=LABEL_TYPE)
                if upcoming and upcoming[0] == row:
                    labels, upcoming = upcoming[1], next(remaining, None)
                    self.check_labels(corpus, row, labels)
                yield int(corpus.id_hashes[row]), labels

        path = self.shard_path(shard)
        for abandoned in self.folder.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
            abandoned.unlink(missing_ok=True)
        write_shard_file(path, cuts(), self.num_classes, self.identity(shard))

    def fits(self, num_labels: int | np.ndarray, num_samples: int | np.ndarray) -> bool | np.ndarray:
        """Whether the number of labels matches the length of the audio."""
        return abs(num_labels - num_samples / SAMPLE_RATE * self.rate_hz) <= LENGTH_TOLERANCE_FRAMES

    def check_labels(self, corpus: Corpus, row: int, labels: NDArray[np.integer]) -> None:
        num_samples = int(corpus.num_samples[row])
        if not self.fits(len(labels), num_samples):
            duration_s = num_samples / SAMPLE_RATE
            raise UserError(
                f"cut {corpus.cut_id(row)} has {format_count(len(labels), 'label')}, but {format_duration(duration_s)} "
                f"at {self.rate_hz} Hz needs about {round(duration_s * self.rate_hz)}",
                f"The labels are of other audio, or at another rate. {RELABEL}",
            )
        if len(labels) and not (labels.min() >= 0 and labels.max() < self.num_classes):
            wrong = labels.min() if labels.min() < 0 else labels.max()
            raise UserError(
                f"cut {corpus.cut_id(row)} has label {wrong}, outside 0 to {self.num_classes - 1}",
                "Delete these labels, and make or import them again",
            )


def estimate_bytes(corpus: Corpus, rate_hz: int, num_classes: int) -> int:
    label_bytes = int(total_duration_s(corpus) * rate_hz) * LABEL_TYPE.itemsize
    return label_bytes + 16 * len(corpus) + _count_shards(corpus) * (6 * num_classes + 512)  # tables and footers


def lock_labels(label_dir: Path) -> AbstractContextManager[None]:
    """Hold this while checking or replacing the codebook or a header."""
    return file_lock(label_dir / ".lock")


def remove_labels(folder: Path) -> None:
    """Delete the labels of a split, and nothing else that the folder may hold."""
    if (folder / _HEADER_NAME).exists():
        for path in [*folder.glob("shard-*.labels"), *folder.glob(".shard-*"), folder / _HEADER_NAME]:
            path.unlink(missing_ok=True)


def _count_shards(corpus: Corpus) -> int:
    return max(1, min(math.ceil(total_duration_s(corpus) / SHARD_DURATION_S), MAX_SHARDS, len(corpus)))
