"""Updates from several corpora: their own orders, interleaved so that each keeps to its share of the audio."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.epoch_order import EpochOrder, ItemLengths
from zipssl.data.sampler import Cursor, PlannedUpdate, SampledItems, Sampler, SamplerState


class _Upcoming(NamedTuple):
    due: float  # samples of the whole mix, at which this item's part has earned half of it
    part: int
    epoch: int
    item: int
    length: int
    after: Cursor


class MixSampler(Sampler):
    """No part is ever much more than an utterance from its share. Item i of part p gets the number i * parts + p."""

    def __init__(
        self,
        parts: Sequence[tuple[ItemLengths, float]],
        epoch_s: float,
        seed: int,
        batch_s: float,
        num_epochs: int | None = None,
        num_updates: int | None = None,
    ) -> None:
        super().__init__(parts[0][0], seed, batch_s, num_epochs, num_updates)
        self._parts, self._epoch_samples = parts, round(epoch_s * SAMPLE_RATE)
        self._orders: dict[int, EpochOrder] = {}

    def plan(self, position: SamplerState) -> PlannedUpdate:
        cursors = list(position.cursors) or [(0, 0, 0)] * len(self._parts)
        wanted, taken = self._real_samples + position.owed_samples, 0
        chosen: list[tuple[int, int, int]] = []
        for each in heapq.merge(*(self._upcoming(part, cursor) for part, cursor in enumerate(cursors))):
            if chosen and taken + each.length / 2 >= wanted:
                break
            chosen.append((each.epoch, each.item * len(cursors) + each.part, each.length))
            cursors[each.part] = each.after
            taken += each.length
        samples = position.samples + taken
        epoch, offset = divmod(samples, self._epoch_samples)
        after = SamplerState(position.update + 1, epoch, offset, samples, self._owed(wanted, taken), tuple(cursors))
        return PlannedUpdate(SampledItems(*np.array(chosen, np.int64).T.copy()), after)

    def _upcoming(self, part: int, cursor: Cursor) -> Iterator[_Upcoming]:
        (dataset, share), (epoch, offset, samples) = self._parts[part], cursor
        while True:
            order = self._orders.get(part)
            if order is None or order.epoch != epoch:
                order = self._orders[part] = EpochOrder(dataset, self._seed, epoch)
            for item, length in zip(*(map(int, column) for column in order.rest_of_run(offset)), strict=True):
                due, samples, offset = (samples + length / 2) / share, samples + length, offset + 1
                if offset == order.count:
                    epoch, offset = epoch + 1, 0
                yield _Upcoming(due, part, order.epoch, item, length, (epoch, offset, samples))
