"""Running a measurement in a process of its own."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal, TypeVar

T = TypeVar("T")


def in_own_process(
    function: Callable[..., T], *arguments: object, start: Literal["spawn", "forkserver"] = "spawn"
) -> T:
    """A process's peak memory never falls. A spawned child inherits ours, and a forkserver's child does not."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(function, *arguments).result()


def memory_mb(name: str) -> float:
    """A figure of this process from Linux, such as VmHWM for its peak."""
    found = re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6
