"""The frame labels of a corpus: memory-mapped, keyed by cut id, and checked against the cuts that use them."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zipssl.data.corpus import Corpus
from zipssl.data.labels.header import CODEBOOK_NAME, RELABEL, LabelHeader, lock_labels, remove_labels
from zipssl.data.labels.shard import FORMAT_VERSION, DamagedShardError, ShardFooter, map_shard, read_footer
from zipssl.errors import AudioError, UserError
from zipssl.files import atomic_write, file_lock
from zipssl.paths import SPLITS

_OPEN_SHARDS = 64  # each map holds a file descriptor, and a process may have as few as 256
_SCANNED_LABELS = 50_000_000  # a store up to this size (280 h) is range-checked on opening; `get` checks the rest


class LabelStore:
    """The labels of one split, by the corpus's rows. Safe across fork."""

    def __init__(self, header: LabelHeader, corpus: Corpus) -> None:
        self.rate_hz = header.rate_hz
        self.num_classes = header.num_classes
        self.codebook_hash = header.codebook_hash
        self.counts = np.zeros(header.num_classes, dtype=np.int64)  # frames per class, over all that was labelled
        self._header = header
        self._corpus = corpus
        self._is_same_corpus = corpus.fingerprint == header.fingerprint
        sizes: list[tuple[int, int]] = []  # cuts and labels of each shard
        self._skipped: list[NDArray[np.intp]] = []
        for shard in range(header.num_shards):
            footer = self._checked_footer(shard)
            self.counts += footer.counts
            self._skipped.append(header.unlabelled_rows(footer))
            sizes.append((footer.num_cuts, footer.num_labels))
        self._shard = lru_cache(_OPEN_SHARDS)(lambda number: map_shard(header.shard_path(number), *sizes[number]))
        self._row_map = None if self._is_same_corpus else np.load(self._match_by_id(), mmap_mode="r")
        if self.counts.sum() <= _SCANNED_LABELS:
            self._check_range()

    @classmethod
    def open(cls, label_dir: Path, split: str, corpus: Corpus) -> "LabelStore":
        header = LabelHeader.read(label_dir / split)
        if header is None:
            raise UserError(
                f"the {split} cuts are not labelled yet: {label_dir} has no labels for them",
                "Run `python -m ssl.kmeans` first, or give --label-dir",
            )
        for other_split in SPLITS:
            other = LabelHeader.read(label_dir / other_split)
            if other and (difference := _difference(header, other)):
                raise UserError(
                    f"the {split} labels in {label_dir}{_example_cut(corpus, 0)} and its {other_split} labels "
                    f"have {difference}",
                    RELABEL,
                )
        return cls(header, corpus)

    def get(self, row: int) -> NDArray[np.int64]:
        """Label t describes the audio from t / rate_hz. Raises AudioError for a cut that labelling skipped."""
        stored_row = int(row if self._row_map is None else self._row_map[row])
        index, shard_number = divmod(stored_row, self._header.num_shards)
        shard = self._shard(shard_number)
        if shard.id_hashes[index] != self._corpus.id_hashes[row]:
            raise UserError(
                f"{self._header.shard_path(shard_number)} has another cut in the place of {self._corpus.cut_id(row)}",
                "Delete it, and repeat the labelling command",
            )
        labels = shard.labels[shard.offsets[index] : shard.offsets[index + 1]].astype(np.int64)
        if not len(labels):
            raise AudioError(
                f"cut {self._corpus.cut_id(row)} has no labels, as its audio was unreadable or shorter than a frame",
                "Fix the audio, and repeat the labelling command",
            )
        self._header.check_labels(self._corpus, row, labels)
        return labels

    def skipped_rows(self) -> NDArray[np.intp]:
        """The rows for which `get` raises AudioError."""
        stored_rows = np.sort(np.concatenate(self._skipped))
        return stored_rows if self._row_map is None else np.flatnonzero(np.isin(self._row_map, stored_rows))

    def _checked_footer(self, shard: int) -> ShardFooter:
        path = self._header.shard_path(shard)
        remedy = "Repeat the labelling command: it redoes only the shards that need it"
        try:
            footer = read_footer(path)
        except FileNotFoundError:
            fault = "is missing"
        except DamagedShardError:
            fault = "is cut short or damaged"
        else:
            if self._header.owns(shard, footer):
                return footer
            fault = "has " + (_difference(footer, self._header) or "the labels of other cuts")
        cuts = _example_cut(self._corpus, shard) if self._is_same_corpus else ""
        raise UserError(f"the label shard {path}{cuts} {fault}", remedy)

    def _match_by_id(self) -> Path:
        """For a subset of the labelled cuts: a file with each cut's stored row, made once for all ranks."""
        header = self._header
        path = self._corpus.index_dir / f"label-rows-{FORMAT_VERSION}-{header.fingerprint}-{header.rate_hz}.npy"
        with file_lock(path.with_suffix(".lock")):
            if not path.exists():
                stored_rows = self._find_rows()
                with atomic_write(path) as file:
                    np.save(file, stored_rows)
        return path

    def _find_rows(self) -> NDArray[np.intp]:
        header, corpus = self._header, self._corpus
        id_hashes = np.empty(header.num_cuts, dtype=np.uint64)
        lengths = np.empty(header.num_cuts, dtype=np.int32)
        for number in range(header.num_shards):
            shard = self._shard(number)
            id_hashes[number :: header.num_shards] = shard.id_hashes
            lengths[number :: header.num_shards] = np.diff(shard.offsets)
        order = np.argsort(id_hashes)
        stored_rows = order[np.searchsorted(id_hashes[order], corpus.id_hashes).clip(max=len(order) - 1)]
        missing = np.flatnonzero(id_hashes[stored_rows] != corpus.id_hashes)
        if len(missing):
            others = f", nor for {len(missing) - 1} more" if len(missing) > 1 else ""
            raise UserError(f"{header.folder} has no labels for cut {corpus.cut_id(missing[0])}{others}", RELABEL)
        lengths = lengths[stored_rows]
        for row in np.flatnonzero((lengths > 0) & np.logical_not(header.fits(lengths, corpus.num_samples)))[:1]:
            header.check_labels(corpus, row, np.zeros(lengths[row], dtype=np.int64))
        return stored_rows

    def _check_range(self) -> None:
        """Let `get` raise its error for any of the corpus's cuts that has a label out of range."""
        for number in range(self._header.num_shards):
            shard = self._shard(number)
            if shard.labels.max(initial=0) < self.num_classes:
                continue
            indices = np.searchsorted(shard.offsets, np.flatnonzero(shard.labels >= self.num_classes), "right") - 1
            for row in np.flatnonzero(np.isin(self._corpus.id_hashes, shard.id_hashes[indices])):
                self.get(int(row))


def write_labels(
    label_dir: Path,
    split: str,
    corpus: Corpus,
    labels_of_row: Callable[[int], NDArray[np.integer]],
    *,
    rate_hz: int,
    num_classes: int,
    codebook_hash: str,
) -> None:
    """Store labels that were made elsewhere. They replace earlier imported labels, but only if all are valid.

    A cut for which `labels_of_row` raises AudioError is stored without labels.
    """

    def labelled(rows: range) -> Iterator[tuple[int, NDArray[np.integer]]]:
        for row in rows:
            with suppress(AudioError):
                yield row, np.asarray(labels_of_row(row))

    header = LabelHeader.plan(label_dir / split, corpus, rate_hz, num_classes, codebook_hash)
    staged = replace(header, folder=label_dir / f".{split}.partial")
    with lock_labels(label_dir):
        if (label_dir / CODEBOOK_NAME).exists():
            raise UserError(
                f"{label_dir} holds labels that `python -m ssl.kmeans` made, so the corpus's own were not stored",
                "To use the corpus's own, move or delete that folder and repeat the command",
            )
        try:
            staged.save()
            for shard in range(staged.num_shards):
                staged.write_shard(shard, corpus, labelled(staged.rows(shard)))
            remove_labels(header.folder)
            header.save()
            for shard in range(staged.num_shards):
                staged.shard_path(shard).replace(header.shard_path(shard))
        finally:
            shutil.rmtree(staged.folder, ignore_errors=True)


def _difference(found: LabelHeader | ShardFooter, expected: LabelHeader) -> str | None:
    if found.rate_hz != expected.rate_hz:
        return f"another rate ({found.rate_hz} Hz, against {expected.rate_hz})"
    if found.codebook_hash != expected.codebook_hash:
        return f"another codebook or layer ({found.codebook_hash}, against {expected.codebook_hash})"
    return None


def _example_cut(corpus: Corpus, row: int) -> str:
    return f" (of cut {corpus.cut_id(row)} and others)" if row < len(corpus) else ""
