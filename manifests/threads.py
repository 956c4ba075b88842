"""A thread pool over a stream of any length."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(function: Callable[[T], R], items: Iterator[T], num_workers: int) -> Iterator[R]:
    """`map`, in order and in batches: `Executor.map` alone would read all the items into memory first."""
    with ThreadPoolExecutor(num_workers) as pool:
        while batch := list(islice(items, 256)):
            yield from pool.map(function, batch)
