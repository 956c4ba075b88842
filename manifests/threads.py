"""A thread pool over a stream of any length."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from zipssl.storage.remote import CONNECTIONS
from zipssl.storage.settings import may_use_network

T = TypeVar("T")
R = TypeVar("R")


def count_threads(num_workers: int) -> int:
    """For reading audio. A server's latency takes many more to hide."""
    return max(num_workers, CONNECTIONS) if may_use_network() else num_workers


def map_in_threads(function: Callable[[T], R], items: Iterator[T], num_workers: int) -> Iterator[R]:
    """`map`, in order and in batches: `Executor.map` alone would read all the items into memory first."""
    with ThreadPoolExecutor(num_workers) as pool:
        while batch := list(islice(items, 256)):
            size = 1 + len(batch) // (4 * num_workers)  # A task for each item would cost more than most items do.
            parts = (batch[start : start + size] for start in range(0, len(batch), size))
            for results in pool.map(lambda part: list(map(function, part)), parts):
                yield from results
