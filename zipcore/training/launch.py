"""Starting the ranks: in this process, as its children, or under torchrun."""

import multiprocessing
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist

from zipcore.errors import UserError
from zipcore.processes import STOP_SIGNALS, die_with, holding_stop_signals, on_stop_signals, under_torchrun
from zipcore.training.ranks import Ranks

Work = Callable[[Ranks, threading.Event], dict[str, Any]]


def count_ranks(asked: int | None) -> tuple[int, int]:
    """The ranks in all, and on this host."""
    if under_torchrun():
        return int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    return asked or 1, asked or 1


def starts_children(world_size: int) -> bool:
    return world_size > 1 and not under_torchrun()


def launch(work: Work, world_size: int, timeout_s: float, fork: bool = False) -> dict[str, Any]:
    """Run `work` on every rank, and return the first rank's result. Its event is set when a signal asks for a stop.

    Children start afresh, and get `work` pickled. With `fork` they share what this process has imported and read,
    but must stay off CUDA, which any library may have initialised here.
    """
    if starts_children(world_size):
        return _run_children(work, world_size, timeout_s, fork)
    stop = threading.Event()
    with on_stop_signals(stop.set):
        return work(_torchrun_ranks(timeout_s) if under_torchrun() else Ranks(), stop)


def _torchrun_ranks(timeout_s: float) -> Ranks:
    die_with(os.getppid())
    try:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_s)))
        store = dist.PrefixStore(_agree_on_attempt(store, rank, world_size, timeout_s), store)
    except dist.DistError as error:
        raise UserError(
            f"rank 0 did not answer within {timeout_s:g} s ({str(error).splitlines()[0]})",
            "Look at its host and its log",
        ) from None
    return Ranks(rank, world_size, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), store, timeout_s)


def _agree_on_attempt(store: Any, rank: int, world_size: int, timeout_s: float) -> str:
    """A name for this attempt. torchrun's store outlives a restart, and still holds the addresses of dead ranks."""
    name = secrets.token_hex(8)
    if rank:
        store.set(f"hello/{rank}", name)
        attempt = store.get(f"answer/{name}").decode()
        store.set(f"{attempt}/joined/{rank}", "1")
        return str(attempt)
    deadline = time.monotonic() + timeout_s
    while waiting := [other for other in range(1, world_size) if not store.check([f"{name}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise UserError(f"rank {waiting[0]} did not start within {timeout_s:g} s", "Look at its host and its log")
        for other in waiting:
            if store.check([f"hello/{other}"]):
                store.set(f"answer/{store.get(f'hello/{other}').decode()}", name)
        time.sleep(0.05)
    return name


def _run_children(work: Work, world_size: int, timeout_s: float, fork: bool) -> dict[str, Any]:
    """One process speaks for all of the ranks."""
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    context = multiprocessing.get_context("fork") if fork else multiprocessing.get_context("spawn")
    if not fork:
        resource_tracker.ensure_running()  # later, its start would unblock the signals
    children: dict[Connection, BaseProcess] = {}
    stop = threading.Event()

    def pass_on_stop() -> None:
        stop.set()
        for child in children.values():
            if child.pid and child.is_alive():
                os.kill(child.pid, signal.SIGUSR1)

    with tempfile.TemporaryDirectory() as folder, on_stop_signals(pass_on_stop):
        try:
            with holding_stop_signals():  # a child inherits this, so none kills it before it has its handlers
                for rank in range(world_size):
                    reader, writer = context.Pipe(duplex=False)
                    arguments = (work, rank, world_size, timeout_s, f"{folder}/store", writer, os.getpid())
                    children[reader] = context.Process(target=_run_child, args=arguments, name=f"rank {rank}")
                    children[reader].start()
                    writer.close()
            if stop.is_set():
                pass_on_stop()
            return _collect(children)
        finally:
            for child in children.values():
                if child.pid:
                    child.kill()
                    child.join()


def _run_child(
    work: Work, rank: int, world_size: int, timeout_s: float, store_path: str, pipe: Connection, launcher_pid: int
) -> None:
    die_with(launcher_pid)
    os.dup2(2, 1)  # standard output is for the launcher's result, and NCCL logs there
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    ranks = Ranks(rank, world_size, rank, world_size, dist.FileStore(store_path, -1), timeout_s)
    try:
        pipe.send(work(ranks, stop))
    except (UserError, OSError) as error:
        pipe.send(error)
        time.sleep(timeout_s)  # until the launcher ends it; leaving now would get this rank blamed as lost


def _collect(children: dict[Connection, BaseProcess]) -> dict[str, Any]:
    results: dict[Any, dict[str, Any]] = {}
    while waiting := [pipe for pipe in children if pipe not in results]:
        for pipe in wait(waiting):
            assert isinstance(pipe, Connection)
            try:
                outcome = pipe.recv()
            except EOFError:
                raise _died(children[pipe]) from None
            if isinstance(outcome, Exception):
                raise outcome
            results[pipe] = outcome
    return results[next(iter(children))]


def _died(child: BaseProcess) -> UserError:
    child.join()
    status = child.exitcode or 0
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    hint = "If the host ran out of memory, lower --max-duration or --num-workers. " * (status == -signal.SIGKILL)
    return UserError(f"{child.name} {how}", f"{hint}Repeat the command to go on from the last checkpoint")
