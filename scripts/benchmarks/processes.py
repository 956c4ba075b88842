"""Running a measurement in a process of its own."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Literal, TypeVar

T = TypeVar("T")


def in_own_process(
    function: Callable[..., T], *arguments: object, start: Literal["spawn", "forkserver"] = "spawn"
) -> T:
    """A process's peak memory never falls. A spawned child inherits ours, and a forkserver's child does not."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(function, *arguments).result()
