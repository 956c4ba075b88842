"""One file of labels: the labels of each cut end to end, then offsets, id hashes, a JSON footer and its size.

The tables come last so that a shard is written in one pass, holding no more than one cut's labels.
"""

import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zipssl.files import atomic_write, check_version

FORMAT_VERSION = 1
LABEL_TYPE = np.dtype("<u2")
MAX_CLASSES = 2**16
_WORD_BYTES = 8


class DamagedShardError(Exception):
    pass


@dataclass(frozen=True)
class ShardFooter:
    codebook_hash: str
    rate_hz: int
    fingerprint: str  # of the corpus that was labelled
    shard: int
    num_shards: int
    num_cuts: int
    num_skipped: int  # cuts without labels
    counts: list[int]  # frames per class

    @property
    def num_labels(self) -> int:
        return sum(self.counts)


@dataclass(frozen=True)
class ShardArrays:
    labels: NDArray[np.uint16]
    offsets: NDArray[np.int64]  # (cuts + 1,) into labels
    id_hashes: NDArray[np.uint64]


def write_shard_file(
    path: Path, cuts: Iterable[tuple[int, NDArray[np.integer]]], num_classes: int, identity: dict[str, str | int]
) -> None:
    """`cuts` yields each id hash with its labels; `identity` holds the footer's fields that are known beforehand."""
    offsets, id_hashes = array("q", [0]), array("Q")
    counts = np.zeros(num_classes, dtype=np.int64)
    with atomic_write(path) as file:
        for id_hash, labels in cuts:
            stored = labels.astype(LABEL_TYPE)
            file.write(stored.tobytes())
            counts += np.bincount(stored, minlength=num_classes)
            offsets.append(offsets[-1] + len(stored))
            id_hashes.append(id_hash)
        file.write(bytes(-file.tell() % _WORD_BYTES))
        file.write(np.asarray(offsets, dtype="<i8").tobytes())
        file.write(np.asarray(id_hashes, dtype="<u8").tobytes())
        sizes = {"num_cuts": len(id_hashes), "num_skipped": int(np.count_nonzero(np.diff(offsets) == 0))}
        footer = {"format_version": FORMAT_VERSION, **identity, **sizes, "counts": counts.tolist()}
        text = json.dumps(footer).encode()
        file.write(text + len(text).to_bytes(_WORD_BYTES, "little"))


def read_footer(path: Path) -> ShardFooter:
    size = path.stat().st_size
    try:
        with open(path, "rb") as file:
            file.seek(max(0, size - _WORD_BYTES))
            text_bytes = int.from_bytes(file.read(), "little")
            if text_bytes > size - _WORD_BYTES:
                raise ValueError("no footer")
            file.seek(size - _WORD_BYTES - text_bytes)
            fields = dict(json.loads(file.read(text_bytes)))
        check_version(fields.pop("format_version", None), FORMAT_VERSION, path)
        footer = ShardFooter(**fields)
        if _tables_start(footer.num_labels) + (2 * footer.num_cuts + 2) * _WORD_BYTES + text_bytes != size:
            raise ValueError("wrong size")
    except (ValueError, TypeError) as error:
        raise DamagedShardError(path) from error
    return footer


def map_shard(path: Path, num_cuts: int, num_labels: int) -> ShardArrays:
    data = np.memmap(path, mode="r").view(np.ndarray)
    start = _tables_start(num_labels)
    middle = start + (num_cuts + 1) * _WORD_BYTES
    return ShardArrays(
        labels=data[: num_labels * LABEL_TYPE.itemsize].view(LABEL_TYPE),
        offsets=data[start:middle].view("<i8"),
        id_hashes=data[middle : middle + num_cuts * _WORD_BYTES].view("<u8"),
    )


def _tables_start(num_labels: int) -> int:
    label_bytes = num_labels * LABEL_TYPE.itemsize
    return label_bytes + -label_bytes % _WORD_BYTES
