"""The measured cuts of all sources, kept on disk while their splits and ids are decided."""

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from manifests.ledger import Reason
from manifests.readers.context import Origin
from zipssl.audio.io import AudioInfo, to_samples
from zipssl.data.cut import Cut, file_stem, hash_text, speaker_group_of, where
from zipssl.data.lhotse_format import entry_of
from zipssl.data.lhotse_sources import audio_only, to_json
from zipssl.data.sorting import DiskTable, disk_array, mix

# The values of `Spool.splits` are places in `Spool.outcomes`. The test sets follow these.
TRAIN, DEV, REPEATED, OVERRULED, LEAKED, REPLACED_DEV, NOISE = range(7)
_OUTCOMES = ("train", "dev", Reason.REPEATED, Reason.OVERRULED, Reason.LEAKED, Reason.REPLACED_DEV, Reason.NOISE)
# What assigned a cut its split: a flag, or a name in the corpus. For shared audio, the lowest claim wins.
Claim = IntEnum("Claim", "FLAGGED_TEST FLAGGED_DEV NAMED_TEST NAMED_DEV UNASSIGNED NAMED_NOISE")
_COLUMNS = ("number", "source", "split", "claim", "id", "id_is_given", "text", "start", "samples", "channel")
# `file` identifies the audio file. `recording` and `speaker` seed the dev set, so they ignore where the corpus lies.
_GROUP_COLUMNS = ("file", "file_name", "recording", "speaker")
_DECODER = msgspec.json.Decoder(Cut)


class Spool:
    """The cuts in the order of their arrival, and a table with a row of numbers and hashes for each."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.table = DiskTable(folder, *_COLUMNS, *_GROUP_COLUMNS)
        self.outcomes: list[str] = list(_OUTCOMES)
        self.sources: Counter[Origin] = Counter()  # the number of cuts from each, by split
        self.source_numbers: dict[tuple[int, Path], int] = {}
        self._file = (folder / "spool").open("w+b", buffering=1 << 20)

    def close(self) -> None:
        self.table.close()
        self._file.close()

    def add(self, cuts: list[Cut], argument: int, source: Origin, split: str, claim: Claim) -> None:
        """`argument` numbers the command's sources, since two of them may hold the same manifest."""
        if split not in self.outcomes:
            self.outcomes.append(split)
        self.sources[Origin(source.path, source.format, split)] += len(cuts)
        number = self.source_numbers.setdefault((argument, source.path), len(self.source_numbers))
        origin = number, self.outcomes.index(split), claim
        for number, cut in enumerate(cuts, len(self.table)):
            assert cut.info is not None and cut.duration_s is not None
            self._file.write(msgspec.json.encode(cut) + b"\n")
            text = hash_text(cut.text) | 1 if cut.text else 0
            channel = 0 if cut.channel is None or cut.info.num_channels == 1 else cut.channel + 1
            if cut.is_rendered:  # Two renderings of one stretch are different audio.
                channel = hash_text(to_json(audio_only(entry_of(cut))))
            span = to_samples(cut.start_s), to_samples(cut.duration_s), channel
            groups = _group_hashes(cut.audio, cut.info, cut.speaker, cut.recording_id)
            self.table.append(number, *origin, hash_text(cut.id), cut.id_is_given, text, *span, *groups)

    def finish(self) -> None:
        """Fill `splits`, by cut number, with the splits that the sources gave. Later steps change it."""
        self.splits = disk_array(self.folder, len(self.table), np.uint16)
        for rows in self.table.blocks():
            self.splits[rows["number"]] = rows["split"]

    def kept(self) -> list[int]:
        """The splits that are written."""
        return [code for code, outcome in enumerate(self.outcomes) if not isinstance(outcome, Reason)]

    def count(self, split: int) -> int:
        return int(np.count_nonzero(self.splits == split))

    def rows(self, *splits: int) -> Iterator[np.ndarray]:
        for rows in self.table.blocks():
            yield rows[np.isin(self.splits[rows["number"]], splits)]

    def cuts(self, *splits: int) -> Iterator[Cut]:
        """The cuts of these splits, or all cuts."""
        return (cut for _, cut in self.numbered_cuts(*splits))

    def numbered_cuts(self, *splits: int) -> Iterator[tuple[int, Cut]]:
        self._file.seek(0)
        for number, line in enumerate(self._file):
            if not splits or self.splits.item(number) in splits:
                yield number, _DECODER.decode(line)

    def look_up(self, row: np.void) -> tuple[Cut, str]:
        """A row's cut, and the file and line that describe it. Slow: for error messages."""
        cut = next(islice(self.cuts(), int(row["number"]), None))
        return cut, where(list(self.source_numbers)[int(row["source"])][1], cut.line)


def span_hashes(rows: np.ndarray) -> np.ndarray:
    """Equal for cuts of exactly the same audio."""
    return mix(rows["file"], rows["start"], rows["samples"], rows["channel"])


@lru_cache(64)
def _group_hashes(audio: str, info: AudioInfo, speaker: str | None, recording_id: str | None) -> tuple[int, ...]:
    speaker = speaker or "folder:" + speaker_group_of(Cut("", audio)).rpartition("/")[2]
    stem = file_stem(audio)
    recording = f"{recording_id or stem} {info.duration_s:.0f}"
    return hash_text(audio), hash_text(stem), hash_text(recording), hash_text(speaker)
