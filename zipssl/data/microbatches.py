"""Cutting an update into micro-batches of about equal cost, and assigning them to ranks."""

import bisect
import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.epoch_order import IntArray
from zipssl.data.sampler import SampledItems


@dataclass(frozen=True)
class MicroBatch:
    key: tuple[int, ...]  # seeds the model's random draws; the same on whichever rank it lands
    sampled: SampledItems
    parent: "MicroBatch | None" = None  # what it was split from, on a rank that has run out of memory


@dataclass(frozen=True)
class MicroBatcher:
    max_duration_s: float
    world_size: int = 1
    accum_grad: int = 1
    quadratic_duration_s: float | None = None

    def costs_s(self, lengths: IntArray) -> NDArray[np.float64]:
        seconds = lengths / SAMPLE_RATE
        return seconds + seconds**2 / self.quadratic_duration_s if self.quadratic_duration_s else seconds

    def padded_cost_s(self, sampled: SampledItems) -> float:
        return len(sampled) * float(self.costs_s(sampled.lengths).max())

    def split(self, sampled: SampledItems) -> list[SampledItems]:
        """The smallest multiple of `accum_grad * world_size` that fits; fewer only if the utterances run out."""
        if not len(sampled):
            return []
        sampled = sampled[np.argsort(-sampled.lengths, kind="stable")]
        costs = self.costs_s(sampled.lengths).tolist()
        multiple = self.accum_grad * self.world_size
        count = min(len(costs), multiple * math.ceil(_fewest_parts(costs, self.max_duration_s) / multiple))
        return [sampled[start:stop] for start, stop in pairwise(_even_edges(costs, count, self.max_duration_s))]

    def assign(self, sampled: SampledItems) -> list[list[MicroBatch]]:
        """Each rank's micro-batches. Round by round, the costliest goes to the least loaded rank."""
        parts = self.split(sampled)
        costs = self.costs_s(np.array([part.lengths[0] for part in parts])) * [len(part) for part in parts]
        by_rank: list[list[MicroBatch]] = [[] for _ in range(self.world_size)]
        loads = np.zeros(self.world_size)
        costliest_first = np.argsort(-costs, kind="stable")
        for indices in np.split(costliest_first, range(self.world_size, len(parts), self.world_size)):
            ranks = np.argsort(loads, kind="stable")[: len(indices)]
            loads[ranks] += costs[indices]
            for rank, index in zip(ranks.tolist(), indices.tolist(), strict=True):
                by_rank[rank].append(MicroBatch((index,), parts[index]))
        return by_rank

    def for_rank(self, sampled: SampledItems, rank: int) -> list[MicroBatch]:
        return self.assign(sampled)[rank]


def _capacity(longest_cost: float, cap: float) -> int:
    """How many utterances a part holds when all are padded to its longest. One over the cap goes alone."""
    return max(1, int(cap / longest_cost))


def _earliest_start(costs: list[float], stop: int, cap: float) -> int:
    return bisect.bisect_left(range(stop), True, key=lambda start: stop - start <= _capacity(costs[start], cap))


def _fewest_parts(costs: list[float], cap: float) -> int:
    """Here and below `costs` descend, so a part's first utterance is its longest."""
    start = parts = 0
    while start < len(costs):
        start += _capacity(costs[start], cap)
        parts += 1
    return parts


def _even_edges(costs: list[float], count: int, cap: float) -> list[int]:
    """Make the costliest of `count` parts as cheap as can be, and then the others as even as that allows."""
    low, limit = 0.0, min(cap, len(costs) * costs[0] * 1.001)
    while limit - low > 1e-3 * limit and limit > costs[-1] / 2:
        middle = (low + limit) / 2
        low, limit = (low, middle) if _fewest_parts(costs, middle) <= count else (middle, limit)

    # earliest[k]: the first item from which k parts still reach the end.
    earliest = [len(costs)]
    for _ in range(count - 1):
        earliest.append(_earliest_start(costs, earliest[-1], limit))

    total = sum(costs)
    for _ in range(2):  # the second pass knows how much padding there is to spread
        edges, spent = [0], 0.0
        for left in range(count - 1, -1, -1):
            start = edges[-1]
            wanted = start + round((total - spent) / (left + 1) / costs[start])
            largest = start + _capacity(costs[start], limit)
            edges.append(min(max(wanted, earliest[left], start + 1), largest, len(costs) - left))
            spent += (edges[-1] - start) * costs[start]
        total = spent
    return edges
