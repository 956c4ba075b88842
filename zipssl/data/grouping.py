"""Joining short clips of one speaker into groups of about 3 s: in memory, or with the same result on disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data import sorting
from zipssl.data.corpus import Corpus
from zipssl.data.epoch_order import IntArray
from zipssl.data.sorting import DiskTable, disk_array

_JOINED_S = 3.0

RowIndices = range | IntArray  # ascending, and so sorted by length


@dataclass(frozen=True)
class Groups:
    """Group g is rows[starts[g] : starts[g] + sizes[g]]. Groups are sorted by length."""

    rows: NDArray[np.integer]
    starts: NDArray[np.integer]
    sizes: NDArray[np.integer]


def take(rows: RowIndices, indices: IntArray) -> IntArray:
    return rows.start + indices if isinstance(rows, range) else rows[indices]


def group_in_memory(
    corpus: Corpus, clips: RowIndices, rng: np.random.Generator, break_prob: float, by_speaker: bool
) -> Groups:
    rows = take(clips, rng.permutation(len(clips)))
    if not len(rows):
        return Groups(rows, rows, rows)
    speakers = corpus.speakers[rows] * by_speaker
    order = np.argsort(speakers, kind="stable")
    rows, speakers = rows[order], speakers[order]
    samples = corpus.num_samples[rows].astype(np.int64)
    is_first = np.concatenate([[True], speakers[1:] != speakers[:-1]])
    firsts, speaker, before = np.flatnonzero(is_first), np.cumsum(is_first) - 1, np.cumsum(samples) - samples
    part = _part_numbers(before - before[firsts][speaker], samples, np.add.reduceat(samples, firsts)[speaker])
    starts = np.flatnonzero(is_first | (np.diff(part, prepend=0) != 0) | (rng.random(len(rows)) < break_prob))
    order = np.argsort(np.add.reduceat(samples, starts), kind="stable")
    return Groups(rows, starts[order], np.diff(starts, append=len(rows))[order])


def group_on_disk(
    corpus: Corpus, clips: RowIndices, rng: np.random.Generator, break_prob: float, folder: Path
) -> Groups:
    """By speaker. The arrays are temporary files in `folder`, and only a block of each is in use at a time."""
    rows, speaker = disk_array(folder, len(clips), np.int32), disk_array(folder, len(clips), np.int32)
    before = disk_array(folder, len(clips) + 1, np.int64)  # samples before each clip
    edges = disk_array(folder, len(clips) + 1, np.int64)  # samples before each speaker
    start, number, last_speaker = 0, -1, None
    for block in _shuffled_by_speaker(corpus, clips, rng, folder):
        stop, hashes = start + len(block), block["speaker"]
        numbers = number + np.cumsum(np.r_[int(hashes[0]) != last_speaker, hashes[1:] != hashes[:-1]])
        rows[start:stop], speaker[start:stop] = block["row"], numbers
        before[start + 1 : stop + 1] = before[start] + np.cumsum(corpus.num_samples[rows[start:stop]])
        np.maximum.at(edges, numbers + 1, before[start + 1 : stop + 1])
        start, number, last_speaker = stop, int(numbers[-1]), int(hashes[-1])

    with DiskTable(folder, "samples", "start", "size") as groups:
        unfinished, last_part = np.zeros(0, np.int64), 0.0
        for span in _spans(len(clips)):
            low, high, own = edges[speaker[span]], edges[speaker[span] + 1], speaker[span]
            part = _part_numbers(before[span] - low, np.diff(before[span.start : span.stop + 1]), high - low)
            is_first = np.diff(own, prepend=speaker[span.start - 1] if span.start else -1) != 0
            is_start = is_first | (np.diff(part, prepend=last_part) != 0) | (rng.random(len(own)) < break_prob)
            end = np.full(int(span.stop == len(clips)), span.stop)
            bounds = np.concatenate([unfinished, span.start + np.flatnonzero(is_start), end])
            groups.extend(np.diff(before[bounds]), bounds[:-1], np.diff(bounds))
            unfinished, last_part = bounds[-1:], part[-1]
        starts, sizes = disk_array(folder, len(groups), np.int32), disk_array(folder, len(groups), np.int32)
        start = 0
        for block in groups.sorted_blocks():
            starts[start : start + len(block)], sizes[start : start + len(block)] = block["start"], block["size"]
            start += len(block)
    return Groups(rows, starts, sizes)


def _part_numbers(before: IntArray, samples: IntArray, speaker_samples: IntArray) -> NDArray[np.float64]:
    """Each speaker's audio is cut into equal parts, so that no very short group is left over."""
    num_parts = np.maximum(1, np.round(speaker_samples / (_JOINED_S * SAMPLE_RATE)))
    return (before + samples / 2) // (speaker_samples / num_parts)


def _shuffled_by_speaker(
    corpus: Corpus, clips: RowIndices, rng: np.random.Generator, folder: Path
) -> Iterator[np.ndarray]:
    shuffled = disk_array(folder, len(clips), np.int32)
    for span in _spans(len(clips)):
        shuffled[span] = take(clips, np.arange(span.start, span.stop))
    rng.shuffle(shuffled)
    with DiskTable(folder, "speaker", "place", "row") as table:
        for span in _spans(len(clips)):
            table.extend(corpus.speakers[shuffled[span]], np.arange(span.start, span.stop), shuffled[span])
        yield from table.sorted_blocks()


def _spans(count: int) -> Iterator[slice]:
    return (slice(start, min(start + sorting.BLOCK_ROWS, count)) for start in range(0, count, sorting.BLOCK_ROWS))
