"""The order of one epoch: shuffled runs of similar length, computed on demand and without per-utterance memory."""

import math
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.rng import keyed_rng

IntArray = NDArray[np.int64]

# A micro-batch that straddles two runs is badly padded, so a run is several of the largest micro-batches long.
_RUN_SAMPLES = 3600 * SAMPLE_RATE
_MIN_BANDS, _MAX_BANDS = 16, 256
_SHORTEST_RUN_SAMPLES = 240 * SAMPLE_RATE  # a corpus too small for that many bands has fewer
_LENGTH_JITTER = 0.03  # varies an utterance's neighbours from epoch to epoch, at about this cost in padding
_SURVEY_SIZE = 16_384


class ItemLengths(Protocol):
    """The part of a `Dataset` that sampling needs."""

    @property
    def mixes_lengths(self) -> bool: ...

    def count(self, epoch: int) -> int: ...

    def lengths(self, epoch: int, items: IntArray) -> IntArray: ...


def _survey(dataset: ItemLengths, epoch: int) -> tuple[IntArray, NDArray[np.float64]]:
    """Evenly spaced item numbers from 0 to the count, and the samples that lie before each. Exact on a small corpus."""
    count = dataset.count(epoch)
    marks = np.linspace(0, count, min(count, _SURVEY_SIZE) + 1).round().astype(np.int64)
    samples = dataset.lengths(epoch, (marks[:-1] + marks[1:]) // 2) * np.diff(marks)
    return marks, np.concatenate([[0.0], np.cumsum(samples, dtype=np.float64)])


def epoch_duration_s(dataset: ItemLengths) -> float:
    return float(_survey(dataset, 0)[1][-1]) / SAMPLE_RATE


class EpochOrder:
    """The items fall into bands of equal audio, each band is dealt into runs, and the runs are shuffled."""

    def __init__(self, dataset: ItemLengths, seed: int, epoch: int) -> None:
        self.epoch = epoch
        self.count = dataset.count(epoch)
        self._dataset, self._seed = dataset, seed
        rng = keyed_rng(seed, "order", epoch)
        marks, samples_before = _survey(dataset, epoch)
        num_runs = samples_before[-1] / _RUN_SAMPLES
        num_bands = int(np.clip(num_runs, min(_MIN_BANDS, samples_before[-1] / _SHORTEST_RUN_SAMPLES), _MAX_BANDS))
        num_bands = 1 if dataset.mixes_lengths else max(1, num_bands)
        inner = np.interp((np.arange(num_bands) + rng.random()) / num_bands * samples_before[-1], samples_before, marks)
        self._band_edges = np.unique([0, self.count, *(inner.astype(np.int64) if num_bands > 1 else [])])
        self._runs_per_band = max(1, int(num_runs / num_bands))
        self._runs = rng.permutation((len(self._band_edges) - 1) * self._runs_per_band)
        first, stop = self._span(self._runs)
        self._run_ends = np.cumsum(stop - first)
        self._cached: tuple[int, IntArray, IntArray] | None = None

    def rest_of_run(self, offset: int) -> tuple[IntArray, IntArray]:
        """The items from position `offset` of the epoch to the end of its run, and their lengths."""
        index = int(np.searchsorted(self._run_ends, offset, side="right"))
        if self._cached is None or self._cached[0] != index:
            self._cached = (index, *self._run(int(self._runs[index])))
        _, items, lengths = self._cached
        start = offset - int(self._run_ends[index]) + len(items)
        return items[start:], lengths[start:]

    def _span(self, runs: IntArray) -> tuple[IntArray, IntArray]:
        band, part = np.divmod(runs, self._runs_per_band)
        size = np.diff(self._band_edges)[band]
        return size * part // self._runs_per_band, size * (part + 1) // self._runs_per_band

    def _run(self, run: int) -> tuple[IntArray, IntArray]:
        band = run // self._runs_per_band
        low, size = int(self._band_edges[band]), int(self._band_edges[band + 1] - self._band_edges[band])
        # An affine map permutes the band without listing it.
        stride, shift = map(int, keyed_rng(self._seed, "band", self.epoch, band).integers(size, size=2))
        while math.gcd(stride, size) != 1:
            stride += 1
        first, stop = self._span(np.array([run]))
        items = low + (np.arange(first[0], stop[0]) * stride + shift) % size
        lengths = self._dataset.lengths(self.epoch, items)
        rng = keyed_rng(self._seed, "run", self.epoch, run)
        if self._dataset.mixes_lengths:
            order = rng.permutation(len(items))
            return items[order], lengths[order]
        # A single run alternates its direction, so that an update across two epochs has similar lengths.
        direction = rng.choice([-1, 1]) if len(self._runs) > 1 else (-1) ** (self.epoch + self._seed)
        order = np.argsort(direction * lengths * (1 + _LENGTH_JITTER * rng.random(len(items))), kind="stable")
        return items[order], lengths[order]
