"""The teacher's unfiltered text, kept a shard at a time, so that work is resumed and shared."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from finetune.pseudolabelling.teacher import Teacher
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.claims import claim
from zipssl.data.corpus import Corpus
from zipssl.data.epoch_order import IntArray
from zipssl.data.read_ahead import read_ahead
from zipssl.errors import AudioError, UserError
from zipssl.files import atomic_write, check_version, file_lock, write_json
from zipssl.messages import format_count, progress, say, warn

FORMAT_VERSION = 1
HEADER_NAME = "shards/header.json"
_SHARD_S, _MOST_SHARDS = 300.0, 4000


class Label(msgspec.Struct):
    id: str
    text: str | None  # None: the audio could not be read
    confidence: float = 0.0  # the geometric mean probability of a character


class Shards:
    """Each is a run of `rows`, whose lengths rise, so that its batches hold little padding."""

    def __init__(self, out: Path, corpus: Corpus, rows: IntArray, teacher: Teacher) -> None:
        self._corpus, self._teacher, self._header_path = corpus, teacher, out / HEADER_NAME
        ends_s = np.cumsum(corpus.num_samples[rows]) / SAMPLE_RATE
        numbers = ends_s // max(_SHARD_S, ends_s[-1] / _MOST_SHARDS)
        self._rows = np.split(rows, 1 + np.flatnonzero(np.diff(numbers)))
        cuts = f"{corpus.fingerprint}-{int(np.bitwise_xor.reduce(corpus.id_hashes[rows])):x}-{len(self._rows)}"
        self._check_header({"format_version": FORMAT_VERSION, "cuts": cuts, **teacher.identity})

    def _check_header(self, wanted: dict[str, object]) -> None:
        path = self._header_path
        with file_lock(path.with_name(".lock")):
            if not path.exists():
                write_json(path, wanted)
            found = json.loads(path.read_bytes())
        check_version(found.get("format_version"), FORMAT_VERSION, path)
        if changed := [name for name in wanted if found.get(name, wanted[name]) != wanted[name]]:
            raise UserError(
                f"{path.parents[1]} was labelled before, and these differ now: {', '.join(changed)}",
                "Give another --out, or delete that folder",
            )

    def transcribe(self, ahead_samples: int) -> int:
        """Wait until every shard is finished, by any process. Return how many this one transcribed."""
        pending = [shard for shard in range(len(self._rows)) if not self._is_finished(shard)]
        say(f"Transcribing: {len(pending):,} of {format_count(len(self._rows), 'shard')} to do")
        count = 0
        for wait in (False, True):  # The second pass takes over from any process that has died.
            for shard in progress(pending, "Waiting for other processes" if wait else "Transcribing", len(pending)):
                with claim(self._header_path.parent, shard, wait) as is_held:
                    if is_held and not self._is_finished(shard):
                        self._write(shard, ahead_samples)
                        count += 1
        return count

    def labels(self) -> Iterator[Label]:
        """In the order of the rows."""
        for shard in range(len(self._rows)):
            yield from self._read(shard)

    def _path(self, shard: int) -> Path:
        return self._header_path.with_name(f"{shard:04}.jsonl")

    def _read(self, shard: int) -> list[Label]:
        return msgspec.json.Decoder(Label).decode_lines(self._path(shard).read_bytes())

    def _is_finished(self, shard: int) -> bool:
        """Not if it is damaged, or if audio that it lacked can now be read."""
        with suppress(FileNotFoundError, ValueError, msgspec.DecodeError):
            pairs = zip(self._rows[shard].tolist(), self._read(shard), strict=True)
            return not any(label.text is None and is_readable(self._corpus, row) for row, label in pairs)
        return False

    def _write(self, shard: int, ahead_samples: int) -> None:
        rows, unreadable = self._rows[shard].tolist(), set[int]()

        def clips() -> Iterator[np.ndarray]:
            for row, load in read_ahead(self._corpus, rows, ahead_samples):
                try:
                    yield load()
                except AudioError as error:
                    if not unreadable:
                        warn(f"skipped: {error}")
                    unreadable.add(row)
                    yield np.zeros(0, np.float32)

        with atomic_write(self._path(shard)) as file:
            for row, (text, log_prob) in zip(rows, self._teacher.transcribe(clips()), strict=True):
                confidence = round(math.exp(log_prob / max(len(text), 1)), 5) if math.isfinite(log_prob) else 0.0
                label = Label(self._corpus.cut_id(row), None if row in unreadable else text, confidence)
                file.write(msgspec.json.encode(label) + b"\n")


def is_readable(corpus: Corpus, row: int) -> bool:
    with suppress(AudioError):
        corpus.load_audio(row)
        return True
    return False
