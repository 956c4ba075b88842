"""Which utterances make up each update. This does not depend on the hardware."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.epoch_order import EpochOrder, IntArray, ItemLengths

REAL_SHARE = 0.875  # of the nominal batch duration; the rest is room for padding

Cursor = tuple[int, int, int]  # in one part of a mix: its epoch, its offset, and the samples drawn from it


@dataclass(frozen=True)
class SampledItems:
    """Items, each with the epoch that it was drawn in, which keys its crop and masks."""

    epochs: IntArray
    items: IntArray
    lengths: IntArray  # samples

    @staticmethod
    def of(dataset: ItemLengths, items: IntArray) -> "SampledItems":
        """As in the first epoch."""
        return SampledItems(np.zeros(len(items), np.int64), items, dataset.lengths(0, items))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: IntArray | slice) -> "SampledItems":
        return SampledItems(self.epochs[index], self.items[index], self.lengths[index])

    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.epochs.tolist(), self.items.tolist(), strict=True))


@dataclass(frozen=True)
class SamplerState:
    """The position in a run. With the seed, it decides every later update."""

    update: int = 0
    epoch: int = 0
    offset: int = 0  # items of this epoch already used; in a mix, samples
    samples: int = 0  # of audio seen so far, which drives every schedule
    owed_samples: int = 0  # what earlier updates fell short of their size, which the next one makes up
    cursors: tuple[Cursor, ...] = ()

    @property
    def audio_s(self) -> float:
        return self.samples / SAMPLE_RATE


@dataclass(frozen=True)
class PlannedUpdate:
    sampled: SampledItems
    after: SamplerState


class Sampler:
    def __init__(
        self,
        dataset: ItemLengths,
        seed: int,
        batch_s: float,
        num_epochs: int | None = None,
        num_updates: int | None = None,
    ) -> None:
        self._dataset, self._seed = dataset, seed
        self._real_samples = max(1, round(batch_s * REAL_SHARE * SAMPLE_RATE))
        self._num_epochs, self._num_updates = num_epochs, num_updates
        self._order: EpochOrder | None = None

    def is_finished(self, position: SamplerState) -> bool:
        return self._is_past_last(position.epoch) or (
            self._num_updates is not None and position.update >= self._num_updates
        )

    def updates(self, position: SamplerState) -> Iterator[PlannedUpdate]:
        while not self.is_finished(position):
            update = self.plan(position)
            position = update.after
            yield update

    def plan(self, position: SamplerState) -> PlannedUpdate:
        epoch, offset = position.epoch, position.offset
        wanted = self._real_samples + position.owed_samples
        parts: list[tuple[IntArray, IntArray, IntArray]] = []
        taken = 0
        while not self._is_past_last(epoch):
            if self._order is None or self._order.epoch != epoch:
                self._order = EpochOrder(self._dataset, self._seed, epoch)
            items, lengths = self._order.rest_of_run(offset)
            # An utterance is taken if at least half of it fits.
            count = max(int(np.searchsorted(np.cumsum(lengths) - lengths / 2, wanted - taken)), 0 if parts else 1)
            parts.append((np.full(count, epoch), items[:count], lengths[:count]))
            taken += int(lengths[:count].sum())
            offset += count
            if offset == self._order.count:
                epoch, offset = epoch + 1, 0
            if count < len(items):
                break
        after = SamplerState(position.update + 1, epoch, offset, position.samples + taken, self._owed(wanted, taken))
        return PlannedUpdate(SampledItems(*map(np.concatenate, zip(*parts, strict=True))), after)

    def _owed(self, wanted: int, taken: int) -> int:
        """The limit matters when utterances are longer than the batch: the deficit would grow for ever."""
        return max(wanted - taken, -self._real_samples)

    def _is_past_last(self, epoch: int) -> bool:
        return self._num_epochs is not None and epoch >= self._num_epochs
