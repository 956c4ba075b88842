"""Keep and sort tables of unsigned integers that may be larger than memory."""

import os
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

BLOCK_ROWS = 1 << 18
_PENDING_VALUES = 1 << 17


def mix(*columns: np.ndarray | int) -> np.ndarray:
    """A 64-bit hash of each row of integer columns, by SplitMix64's finaliser. A number stands for a whole column."""
    mixed = np.zeros(1, np.uint64)
    for column in columns:
        mixed = (mixed ^ np.asarray(column).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed


def disk_array(folder: Path, size: int, dtype: type) -> np.ndarray:
    """Zeros in a nameless temporary file, which the kernel may page out."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=(max(1, size),)))[:size]


class DiskTable(AbstractContextManager["DiskTable"]):
    """Rows of named uint64 columns in a nameless temporary file. Only a block of rows is ever in memory."""

    def __init__(self, folder: Path, *columns: str) -> None:
        # Big-endian, so that comparing two rows as bytes compares their columns from left to right.
        self.dtype = np.dtype([(name, ">u8") for name in columns])
        self._folder, self._columns = folder, columns
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by __exit__)
        self._pending = array("Q")
        self._num_stored = 0

    def close(self, *_: object) -> None:
        self._file.close()

    __exit__ = close

    def __len__(self) -> int:
        return self._num_stored + len(self._pending) // len(self._columns)

    def append(self, *values: int) -> None:
        self._pending.extend(values)
        if len(self._pending) >= _PENDING_VALUES:
            self._flush()

    def extend(self, *columns: np.ndarray) -> None:
        self._flush()
        self._store(np.stack([column.astype(np.uint64) for column in columns], axis=1).astype(">u8"))

    def blocks(self) -> Iterator[np.ndarray]:
        """The rows in the order of their arrival."""
        self._flush()
        for start in range(0, len(self), BLOCK_ROWS):
            yield self._read(start, min(start + BLOCK_ROWS, len(self)))

    def sorted_blocks(self) -> Iterator[np.ndarray]:
        """The rows in ascending order, by an external merge sort."""
        as_bytes = np.dtype(f"S{self.dtype.itemsize}")
        with DiskTable(self._folder, *self._columns) as runs:
            for block in self.blocks():
                runs._store(np.sort(block.view(as_bytes)))
            cursors = list(range(0, len(self), BLOCK_ROWS))
            ends = [min(start + BLOCK_ROWS, len(self)) for start in cursors]
            heads = [np.zeros(0, as_bytes) for _ in cursors]
            share = max(1, BLOCK_ROWS // max(1, len(cursors)))
            while True:
                for run, head in enumerate(heads):
                    stop = min(cursors[run] + share - len(head), ends[run])
                    heads[run] = np.concatenate([head, runs._read(cursors[run], stop).view(as_bytes)])
                    cursors[run] = stop
                if not any(map(len, heads)):
                    return
                # No unread row can come before the smallest of the last rows read.
                bound = min(head[-1] for head in heads if len(head))
                counts = [int(np.searchsorted(head, bound, side="right")) for head in heads]
                ready = np.concatenate([head[:count] for head, count in zip(heads, counts, strict=True)])
                heads = [head[count:] for head, count in zip(heads, counts, strict=True)]
                yield np.sort(ready, kind="stable").view(self.dtype)

    def sorted_groups(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (rows, leaders) in sorted order: beside each row, the first row that has the same first column."""
        key, carried = self._columns[0], np.zeros(0, self.dtype)
        for block in self.sorted_blocks():
            rows = np.concatenate([carried, block], dtype=self.dtype)
            starts = np.r_[True, rows[key][1:] != rows[key][:-1]]
            leaders = rows[np.maximum.accumulate(np.where(starts, np.arange(len(rows)), 0))]
            yield block, leaders[len(carried) :]
            carried = leaders[-1:].copy()

    def sorted_firsts(self) -> Iterator[np.ndarray]:
        """For each value of the first column, the lowest row."""
        key, previous = self._columns[0], None
        for rows in self.sorted_blocks():
            yield rows[np.r_[previous != int(rows[key][0]), rows[key][1:] != rows[key][:-1]]]
            previous = int(rows[key][-1])

    def sorted_repeats(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (earlier rows, later rows): the neighbours in sorted order that have the same first column."""
        key, carried = self._columns[0], np.zeros(0, self.dtype)
        for block in self.sorted_blocks():
            rows = np.concatenate([carried, block], dtype=self.dtype)
            repeats = np.flatnonzero(rows[key][1:] == rows[key][:-1])
            if len(repeats):
                yield rows[repeats], rows[repeats + 1]
            carried = rows[-1:].copy()

    def _flush(self) -> None:
        if self._pending:
            self._store(np.frombuffer(self._pending, np.uint64).astype(">u8").view(self.dtype))
            self._pending = array("Q")

    def _store(self, rows: np.ndarray) -> None:
        self._file.write(rows.tobytes())
        self._file.flush()
        self._num_stored += len(rows)

    def _read(self, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        return np.frombuffer(os.pread(self._file.fileno(), (stop - start) * size, start * size), self.dtype)
