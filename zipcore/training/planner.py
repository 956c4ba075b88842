"""Which utterances make up each update. Nothing here knows the hardware."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zipcore.rates import SAMPLE_RATE
from zipcore.training.order import EpochOrder, Integers, Items

REAL_SHARE = 0.875  # of the nominal batch duration; the rest is room for padding


@dataclass(frozen=True)
class Draws:
    """Items, each with the epoch that it was drawn in, which keys its crop and masks."""

    epochs: Integers
    items: Integers
    lengths: Integers  # samples

    @staticmethod
    def of(source: Items, items: Integers) -> "Draws":
        """As in the first epoch."""
        return Draws(np.zeros(len(items), np.int64), items, source.lengths(0, items))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Integers | slice) -> "Draws":
        return Draws(self.epochs[index], self.items[index], self.lengths[index])

    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.epochs.tolist(), self.items.tolist(), strict=True))


@dataclass(frozen=True)
class Position:
    """All that is needed to go on from any point of a run."""

    update: int = 0
    epoch: int = 0
    offset: int = 0  # items of this epoch already used
    samples: int = 0  # the clock
    owed_samples: int = 0  # what whole utterances left over, so that the average comes out right

    @property
    def audio_s(self) -> float:
        return self.samples / SAMPLE_RATE


@dataclass(frozen=True)
class Update:
    draws: Draws
    after: Position


class Planner:
    def __init__(
        self, items: Items, seed: int, batch_s: float, num_epochs: int | None = None, num_updates: int | None = None
    ) -> None:
        self._items, self._seed = items, seed
        self._real_samples = max(1, round(batch_s * REAL_SHARE * SAMPLE_RATE))
        self._num_epochs, self._num_updates = num_epochs, num_updates
        self._order: EpochOrder | None = None

    def is_finished(self, position: Position) -> bool:
        return self._is_past_last(position.epoch) or (
            self._num_updates is not None and position.update >= self._num_updates
        )

    def updates(self, position: Position) -> Iterator[Update]:
        while not self.is_finished(position):
            update = self.plan(position)
            position = update.after
            yield update

    def plan(self, position: Position) -> Update:
        epoch, offset = position.epoch, position.offset
        wanted = self._real_samples + position.owed_samples
        parts: list[tuple[Integers, Integers, Integers]] = []
        taken = 0
        while not self._is_past_last(epoch):
            if self._order is None or self._order.epoch != epoch:
                self._order = EpochOrder(self._items, self._seed, epoch)
            items, lengths = self._order.rest_of_run(offset)
            # An utterance is in if its middle is.
            count = max(int(np.searchsorted(np.cumsum(lengths) - lengths / 2, wanted - taken)), 0 if parts else 1)
            parts.append((np.full(count, epoch), items[:count], lengths[:count]))
            taken += int(lengths[:count].sum())
            offset += count
            if offset == self._order.count:
                epoch, offset = epoch + 1, 0
            if count < len(items):
                break
        # Utterances longer than the batch would otherwise run up a debt without end.
        owed = max(wanted - taken, -self._real_samples)
        after = Position(position.update + 1, epoch, offset, position.samples + taken, owed)
        return Update(Draws(*map(np.concatenate, zip(*parts, strict=True))), after)

    def _is_past_last(self, epoch: int) -> bool:
        return self._num_epochs is not None and epoch >= self._num_epochs
