"""Forked, single-threaded workers that exit with their parent."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar, cast

from threadpoolctl import threadpool_limits

from zipssl.errors import UserError
from zipssl.processes import count_cores, describe_exit, exit_with_parent

Job = TypeVar("Job")
T = TypeVar("T")


def count_workers(requested: int | None) -> int:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():  # CUDA does not survive a fork; torchrun gives each GPU a process
        return 1
    if requested is not None:
        return max(1, requested)
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit():  # this process's share of the host, from the user or torchrun
        return max(1, int(threads))
    return count_cores()


def parallel_map(function: Callable[[Job], T], jobs: Sequence[Job], num_workers: int) -> Iterator[tuple[int, T]]:
    """Each job's index and result, as they finish. A single worker runs in this process.

    Each worker has its own pipe: the standard library's pools share one, and can hang when a worker is killed.
    """
    if min(num_workers, len(jobs)) <= 1:
        with _single_threaded():
            yield from enumerate(map(function, jobs))
        return
    fork, parent_pid = multiprocessing.get_context("fork"), os.getpid()
    num_taken = fork.Value("q", 0)

    def take_job() -> int:
        with num_taken.get_lock():
            num_taken.value += 1
            return num_taken.value - 1

    def work(pipe: Connection) -> None:
        exit_with_parent(parent_pid)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
        try:
            with _single_threaded():
                while (index := take_job()) < len(jobs):
                    pipe.send((index, function(jobs[index])))
        except (UserError, OSError) as error:
            pipe.send(error)

    workers: dict[Connection, BaseProcess] = {}
    try:
        for _ in range(min(num_workers, len(jobs))):
            reader, writer = fork.Pipe(duplex=False)
            worker: BaseProcess = fork.Process(target=work, args=(writer,), daemon=True)
            worker.start()
            workers[reader] = worker
            writer.close()
        while workers:
            pipe = cast(Connection, wait(workers)[0])
            try:
                item = pipe.recv()
            except (EOFError, OSError):
                (worker := workers.pop(pipe)).join()
                if worker.exitcode:
                    remedy = "If the host ran out of memory, lower --num-workers. Repeat the command to continue"
                    raise UserError(f"a worker {describe_exit(worker.exitcode)}", remedy) from None
                continue
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()


@contextmanager
def _single_threaded() -> Iterator[None]:
    """More threads could round differently, and so change a label. After a fork, OpenMP's threads also hang."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        stack.enter_context(threadpool_limits(1))
        yield
