"""Loading micro-batches ahead of the model, in worker processes. What is loaded never depends on how many there are.

A large micro-batch is loaded in pieces, so that a few micro-batches in memory keep many workers busy. Threads of the
rank collect the pieces, join them and pin them, which leaves the training thread only the upload to start.

For audio behind URLs, each piece's cuts are loaded by many threads, and more workers take turns on the same cores.
"""

import math
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from itertools import pairwise
from multiprocessing import active_children
from multiprocessing.context import ForkContext, ForkProcess
from queue import SimpleQueue
from typing import TypeVar

import torch

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.dataset import Batch, Dataset, Split
from zipssl.data.microbatches import MicroBatch
from zipssl.data.sampler import SampledItems
from zipssl.data.shared_memory import BatchHeader, SharedBuffer, pin
from zipssl.errors import StorageError
from zipssl.messages import warn
from zipssl.processes import STOP_SIGNALS, count_cores, exit_with_parent
from zipssl.storage.remote import CONNECTIONS
from zipssl.storage.settings import may_use_network

T = TypeVar("T")
PendingBatches = list[tuple[MicroBatch, Callable[[], Batch]]]

PIECE_S = 640.0  # 41 MB of samples
_CPU_WORKERS = 2
_MAX_WORKERS = 16  # these decode FLAC about twice as fast as a GPU trains
_SPARE_PIECES = 2  # a worker that finishes finds the next piece waiting
_JOINING_THREADS = 2
_REMOTE_TURNS = 2  # workers in the place of one, so that one decodes while the other waits
_STALLED_S = 5.0  # after a request to stop, a server gets this long

_worker_datasets: Mapping[Split, Dataset]
_worker_slots: list[SharedBuffer]


def count_workers(asked: int | None, device_type: str, local_ranks: int) -> int:
    """By default, all but one of a rank's cores on a GPU; on a CPU only a few, since the model needs the cores."""
    if asked is not None:
        return asked
    if device_type == "cpu":
        return _CPU_WORKERS
    return min(max(count_cores() // local_ranks - 1, 1), _MAX_WORKERS)


class _Worker(ForkProcess):
    def terminate(self) -> None:
        """When a worker dies, the pool terminates the rest and waits. They ignore SIGTERM, so it would hang."""
        self.kill()


class _Forking(ForkContext):
    """Forked workers share the corpus's memory maps. Forking is safe because they never use torch."""

    Process = _Worker


class Loader:
    """Once a store is lost, every batch is empty, and `failure` says why. So the ranks can still agree to stop."""

    def __init__(
        self, datasets: Mapping[Split, Dataset], num_workers: int, stop: threading.Event | None = None
    ) -> None:
        self.failure: StorageError | None = None
        self._datasets, self._stop = datasets, stop if may_use_network() else None
        num_workers *= _REMOTE_TURNS if may_use_network() else 1
        self._depth = num_workers + _SPARE_PIECES if num_workers else 0
        self._slots = [SharedBuffer() for _ in range(self._depth)]
        self._free_slots: SimpleQueue[int] = SimpleQueue()
        for index in range(self._depth):
            self._free_slots.put(index)
        self._gpu: int | None = None
        # These executors start their threads at their first jobs, so the fork below copies none.
        self._collectors, self._joiners = (
            ThreadPoolExecutor(count, initializer=self._select_gpu) for count in (max(self._depth, 1), _JOINING_THREADS)
        )
        self._pool: ProcessPoolExecutor | None = None
        if num_workers:
            others = set(active_children())
            self._pool = ProcessPoolExecutor(
                num_workers, _Forking(), _start_worker, (datasets, self._slots, os.getpid())
            )
            self._pool.submit(int).result()  # fork now, before the model and the process group exist
            self._workers = set(active_children()) - others

    def close(self) -> None:
        if self._pool and may_use_network():  # They may be waiting for a server.
            for worker in self._workers:
                worker.kill()
        for executor in (self._pool, self._collectors, self._joiners):
            if executor:
                executor.shutdown(cancel_futures=True)
        for slot in self._slots:
            slot.close()

    def request(self, split: Split, sampled: SampledItems) -> Callable[[], Batch]:
        """Start loading; the result of the call waits for the batch."""
        pieces, pinned = _pieces(sampled), torch.cuda.is_initialized()
        self._gpu = torch.cuda.current_device() if pinned else None
        future: Future[Batch] | None = None
        if self._pool and len(pieces) == 1:
            future = self._collectors.submit(self._collect, self._pool, split, sampled, pinned)
        elif self._pool:
            parts = [self._collectors.submit(self._collect, self._pool, split, piece, False) for piece in pieces]
            future = self._joiners.submit(self._join, split, parts, pinned)

        def load() -> Batch:
            try:
                if future:
                    return self._wait_for(future)
            except BrokenProcessPool:
                self._drop_pool()
            batches = [_load_piece(self._datasets[split], piece) for piece in pieces]
            return self._datasets[split].join(batches) if len(batches) > 1 else batches[0]

        def result() -> Batch:
            try:
                return Batch({}, []) if self.failure else load()
            except StorageError as error:
                self.failure = error
                return Batch({}, [])

        return result

    def prefetch(
        self, split: Split, groups: Iterable[tuple[T, list[MicroBatch]]]
    ) -> Iterator[tuple[T, PendingBatches]]:
        """Yield each labelled group of micro-batches, while enough later ones load to keep every worker busy."""
        queue: deque[tuple[T, PendingBatches]] = deque()
        sizes: deque[int] = deque()
        for label, group in groups:
            queue.append((label, [(part, self.request(split, part.sampled)) for part in group]))
            sizes.append(max(1, sum(_count_pieces(part.sampled) for part in group)))
            while queue and sum(sizes) - sizes[0] >= self._depth:
                sizes.popleft()
                yield queue.popleft()
        yield from queue

    def _wait_for(self, future: Future[Batch]) -> Batch:
        while self._stop and not wait([future], _STALLED_S).done:
            if self._stop.is_set() and not wait([future], _STALLED_S).done:
                raise StorageError("the run was asked to stop while it waited for its audio", "Repeat the command")
        return future.result()

    def _select_gpu(self) -> None:
        """A new thread starts on the first GPU, and pinning would take memory there for a context of its own."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    def _collect(self, pool: ProcessPoolExecutor, split: Split, sampled: SampledItems, pinned: bool) -> Batch:
        index = self._free_slots.get()
        try:
            return self._slots[index].read(pool.submit(_load, split, sampled, index).result(), pinned)
        finally:
            self._free_slots.put(index)

    def _join(self, split: Split, parts: list[Future[Batch]], pinned: bool) -> Batch:
        batch = self._datasets[split].join([part.result() for part in parts])
        return pin(batch) if pinned else batch

    def _drop_pool(self) -> None:
        if self._pool:
            warn("a loader process died, perhaps for lack of memory; this rank now loads its own data, more slowly")
            self._pool = None


def _count_pieces(sampled: SampledItems) -> int:
    return max(1, min(math.ceil(sampled.lengths.sum() / SAMPLE_RATE / PIECE_S), len(sampled)))


def _pieces(sampled: SampledItems) -> list[SampledItems]:
    count = _count_pieces(sampled)
    return [
        sampled[start:stop] for start, stop in pairwise(len(sampled) * index // count for index in range(count + 1))
    ]


def _start_worker(datasets: Mapping[Split, Dataset], slots: list[SharedBuffer], parent_pid: int) -> None:
    global _worker_datasets, _worker_slots
    _worker_datasets, _worker_slots = datasets, slots
    exit_with_parent(parent_pid)
    # A terminal or a scheduler signals the whole group, and the rank still needs data for its last update.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _load(split: Split, sampled: SampledItems, slot: int) -> BatchHeader:
    return _worker_slots[slot].write(_load_piece(_worker_datasets[split], sampled))


def _load_piece(dataset: Dataset, sampled: SampledItems) -> Batch:
    if not may_use_network():
        return dataset.load(sampled)
    return dataset.join(list(_threads(os.getpid()).map(dataset.load_item, *zip(*sampled.pairs(), strict=True))))


@cache
def _threads(_pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CONNECTIONS)
