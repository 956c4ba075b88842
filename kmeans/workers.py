"""Forked processes that share a job, each on one thread, and die with their parent."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar, cast

from threadpoolctl import threadpool_limits

from zipssl.errors import UserError
from zipssl.processes import exit_with_parent

T = TypeVar("T")


def count_workers(asked: int | None, on_gpu: bool) -> int:
    torch = sys.modules.get("torch")
    # CUDA does not survive a fork. torchrun gives each GPU a process.
    if on_gpu or (torch and torch.cuda.is_initialized()):
        return 1
    if asked is not None:
        return max(1, asked)
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit():  # The user's, or torchrun's, share of the host for this process.
        return max(1, int(threads))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gather(work: Callable[[int], Iterable[T]], num_workers: int) -> Iterator[T]:
    """Everything that `work(0)` to `work(num_workers - 1)` yield, as it arrives."""
    if num_workers == 1:
        with _one_thread():
            yield from work(0)
        return
    context = multiprocessing.get_context("fork")
    children: dict[Connection, BaseProcess] = {}
    try:
        for index in range(num_workers):
            reader, writer = context.Pipe(duplex=False)
            child = context.Process(target=_serve, args=(work, index, writer, os.getpid()), daemon=True)
            child.start()
            children[reader] = child
            writer.close()
        while children:
            for pipe in cast(list[Connection], wait(children)):
                try:
                    item = pipe.recv()
                except (EOFError, OSError):
                    _reap(children.pop(pipe))
                    continue
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for process in children.values():
            process.kill()
            process.join()


def _serve(work: Callable[[int], Iterable[object]], index: int, pipe: Connection, parent_pid: int) -> None:
    exit_with_parent(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    try:
        with _one_thread():
            for item in work(index):
                pipe.send(item)
    except (UserError, OSError) as error:
        pipe.send(error)


@contextmanager
def _one_thread() -> Iterator[None]:
    """More threads could round differently, and so change a label. After a fork, OpenMP's would also hang."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        stack.enter_context(threadpool_limits(1))
        yield


def _reap(child: BaseProcess) -> None:
    child.join()
    if child.exitcode:
        raise UserError(
            f"a worker ended with status {child.exitcode}",
            "If the host ran out of memory, lower --num-workers. Repeat the command to go on",
        )
