"""Loading micro-batches ahead of the model, in worker processes. What is loaded never depends on how many there are."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from zipcore.messages import warn
from zipcore.processes import STOP_SIGNALS, die_with
from zipcore.training.microbatches import MicroBatch
from zipcore.training.planner import Draws
from zipcore.training.task import Batch, Split, Task

T = TypeVar("T")
Loaded = list[tuple[MicroBatch, Callable[[], Batch]]]
_worker_task: Task


class Loader:
    def __init__(self, task: Task, num_workers: int) -> None:
        self._task = task
        self._depth = 2 * num_workers
        self._pool: ProcessPoolExecutor | None = None
        if num_workers:
            context = multiprocessing.get_context("fork")  # workers share the memory maps, and never touch torch
            self._pool = ProcessPoolExecutor(num_workers, context, _start_worker, (task, os.getpid()))
            self._pool.submit(int).result()  # fork now, before the model and the process group exist

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def request(self, split: Split, draws: Draws) -> Callable[[], Batch]:
        """Start loading; the result of the call waits for the batch."""
        future: Future[Batch] | None = None
        try:
            future = self._pool.submit(_load, split, draws) if self._pool else None
        except BrokenProcessPool:
            self._lose_pool()

        def result() -> Batch:
            try:
                if future:
                    return future.result()
            except BrokenProcessPool:
                self._lose_pool()
            return self._task.load(split, draws)

        return result

    def ahead(self, split: Split, shares: Iterable[tuple[T, list[MicroBatch]]]) -> Iterator[tuple[T, Loaded]]:
        """Yield each share while the next ones load."""
        queue: deque[tuple[T, Loaded]] = deque()
        for label, share in shares:
            queue.append((label, [(part, self.request(split, part.draws)) for part in share]))
            while queue and sum(max(1, len(loaded)) for _, loaded in queue) - max(1, len(queue[0][1])) >= self._depth:
                yield queue.popleft()
        yield from queue

    def _lose_pool(self) -> None:
        if self._pool:
            warn("a loader process died, perhaps for lack of memory; this rank now loads its own data, more slowly")
            self._pool = None
            # The pool ends the dead one's siblings with SIGTERM, which they ignore.
            for worker in multiprocessing.active_children():
                worker.kill()


def _start_worker(task: Task, parent_pid: int) -> None:
    global _worker_task
    _worker_task = task
    die_with(parent_pid)
    # A terminal or a scheduler signals the whole group, and the rank still needs data for its last update.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _load(split: Split, draws: Draws) -> Batch:
    return _worker_task.load(split, draws)
