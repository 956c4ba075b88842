"""Each side of a comparison has a process of its own. The sides take turns, so the machine's drift cancels."""

import multiprocessing
import random
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from scripts.benchmarks.workloads import Case, Workload
from zipssl.messages import say

Side = tuple[Callable[[Case], Workload], Case]


@dataclass
class Measured:
    saved_mb: float  # What autograd kept for the backward pass, besides the parameters.
    seconds: list[float] = field(default_factory=list)  # Per run, one mean for each turn.


def take_turns(sides: Mapping[str, Side], turns: int, runs_per_turn: int = 1) -> dict[str, Measured]:
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in sides}
        results = {}
        for name, side in sides.items():
            say(f"warming up: {name}")
            results[name] = Measured(pools[name].submit(_TimedProcess.start, side, runs_per_turn).result())
        for turn in range(1, turns + 1):
            for name, pool in pools.items():
                results[name].seconds.append(pool.submit(_TimedProcess.time, turn, runs_per_turn).result())
            times = ", ".join(f"{name} {result.seconds[-1]:.3f} s" for name, result in results.items())
            say(f"turn {turn} of {turns}: {times}")
    return results


def start_workload(side: Side) -> Workload:
    build, case = side
    torch.set_num_threads(case.threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    random.seed(0)
    return build(case)


class _TimedProcess:
    """The state of one side's process."""

    case: ClassVar[Case]
    workload: ClassVar[Workload]

    @classmethod
    def start(cls, side: Side, runs: int) -> float:
        """Warm up, and return the megabytes that one run saves for its backward pass."""
        cls.case, cls.workload = side[1], start_workload(side)
        parameters = {parameter.untyped_storage().data_ptr() for parameter in cls.workload.model.parameters()}
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            # Graphs that the backward pass builds and frees at once are not held between the passes.
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in parameters and torch._C._current_autograd_node() is None:
                storages[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            cls.workload.run(-1)
        cls.time(0, runs)
        return sum(storages.values()) / 1e6

    @classmethod
    def time(cls, turn: int, runs: int) -> float:
        start = cls._now()
        for run in range(runs):
            cls.workload.run(turn * runs + run)
        return (cls._now() - start) / runs

    @classmethod
    def _now(cls) -> float:
        if cls.case.device == "cuda":
            torch.cuda.synchronize()
        # For one thread, processor time is the wall time of an idle machine.
        return time.process_time() if cls.case.device == "cpu" and cls.case.threads == 1 else time.perf_counter()
