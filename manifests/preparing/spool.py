"""The measured cuts of all sources, kept on disk while their splits and ids are decided."""

import tempfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from zipssl.audio.io import AudioInfo, to_samples
from zipssl.data.cut import Cut, file_stem, folder_of, hash_text, where
from zipssl.data.sorting import DiskTable, disk_array, mix

TRAIN, DEV, DROPPED = range(3)  # a kept cut's fate is its split's place in SPLITS
_COLUMNS = ("number", "source", "is_dev", "id", "id_is_given", "text", "start", "samples", "channel")
_GROUP_COLUMNS = ("file", "file_name", "recording", "speaker")
_DECODER = msgspec.msgpack.Decoder(list[Cut])


class Spool:
    """Cuts in the order of their arrival, and a table of hashes that describes them.

    `file` tells recordings apart. `recording` and `speaker` order the hold-out, so they ignore where the corpus lies.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.table = DiskTable(folder, *_COLUMNS, *_GROUP_COLUMNS)
        self.source_paths: list[Path] = []
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by __exit__)
        self._batch_sizes: list[int] = []

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self.table.__exit__()
        self._file.close()

    def __len__(self) -> int:
        return len(self.table)

    def add(self, cuts: list[Cut], source: int, is_dev: bool) -> None:
        self._batch_sizes.append(self._file.write(msgspec.msgpack.encode(cuts)))
        for number, cut in enumerate(cuts, len(self)):
            assert cut.info is not None and cut.duration_s is not None
            text = hash_text(cut.text) | 1 if cut.text else 0
            channel = 0 if cut.channel is None or cut.info.num_channels == 1 else cut.channel + 1
            span = to_samples(cut.start_s), to_samples(cut.duration_s), channel
            groups = _groups(cut.audio, cut.info, cut.speaker)
            self.table.append(number, source, is_dev, hash_text(cut.id), cut.id_is_given, text, *span, *groups)

    def given_fates(self) -> np.ndarray:
        """TRAIN or DEV for each cut, as the sources have it."""
        fates = disk_array(self.folder, len(self), np.uint8)
        for rows in self.table.blocks():
            fates[rows["number"]] = np.where(rows["is_dev"], DEV, TRAIN)
        return fates

    def rows(self, fates: np.ndarray, *wanted: int) -> Iterator[np.ndarray]:
        for rows in self.table.blocks():
            yield rows[np.isin(fates[rows["number"]], wanted)]

    def batches(self) -> Iterator[tuple[slice, list[Cut]]]:
        """Yield (the cuts' numbers, the cuts)."""
        self._file.seek(0)
        first = 0
        for size in self._batch_sizes:
            cuts = _DECODER.decode(self._file.read(size))
            yield slice(first, first + len(cuts)), cuts
            first += len(cuts)

    def look_up(self, row: np.void) -> tuple[Cut, str]:
        """A cut and the place that describes it. Slow: for messages."""
        number = int(row["number"])
        cut = next(cuts[number - numbers.start] for numbers, cuts in self.batches() if number < numbers.stop)
        return cut, where(self.source_paths[int(row["source"])], cut.line)


def spans(rows: np.ndarray) -> np.ndarray:
    """Equal for cuts of the same audio."""
    return mix(rows["file"], rows["start"], rows["samples"], rows["channel"])


@lru_cache(64)
def _groups(audio: str, info: AudioInfo, speaker: str | None) -> tuple[int, ...]:
    speaker = speaker or "folder:" + folder_of(audio).rpartition("/")[2]
    stem = file_stem(audio)
    return hash_text(audio), hash_text(stem), hash_text(f"{stem} {info.duration_s:.0f}"), hash_text(speaker)
