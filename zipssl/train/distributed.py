"""Starting the ranks of a run, their collectives, and naming a rank that is lost."""

import atexit
import multiprocessing
import os
import re
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from zipssl.errors import UserError
from zipssl.messages import say
from zipssl.processes import (
    STOP_SIGNALS,
    blocking_stop_signals,
    describe_exit,
    exit_with_parent,
    on_stop_signals,
    under_torchrun,
)

T = TypeVar("T")
PROBE_TIMEOUT_S = 10.0
_SHUTDOWN_S = 60.0  # after a failed collective, for finishing a checkpoint and giving the message
# How torch and NCCL word a fault of this rank's own device or memory. CUDA reports one late, often in a collective.
_LOCAL_FAULT = re.compile(r"cuda (\w+ )?(error|failure)|out of memory|can't allocate memory", re.IGNORECASE)


@dataclass(frozen=True)
class RankGroup:
    """Each collective returns once the device has finished it, or raises a UserError within `timeout_s`.

    After such an error the process has to end, and does so with status 2.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: dist.Store = field(default_factory=dist.HashStore)
    timeout_s: float = 0.0
    _failures: list[UserError] = field(default_factory=list, init=False, compare=False)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def join(self, device: torch.device) -> None:
        # Blocking waits turn off NCCL's watchdog, which would abort on a timeout before we can name the lost rank.
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
        # NCCL takes all of its buffers in the first collective, and none later, when micro-batches fill the GPU.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        backend = "nccl" if device.type == "cuda" else "gloo"
        timeout = timedelta(seconds=self.timeout_s)
        self._collective(
            lambda: dist.init_process_group(backend, None, timeout, self.world_size, self.rank, self.store)
        )

    def leave(self) -> None:
        self.barrier()
        self._collective(dist.destroy_process_group)

    def barrier(self) -> None:
        self.gather(None)

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        self._collective(lambda: dist.all_reduce(tensor))

    def broadcast_(self, tensor: torch.Tensor) -> None:
        self._collective(lambda: dist.broadcast(tensor, 0))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        self._collective(lambda: dist.all_gather_object(values, value))
        return values

    def long_barrier(self, timeout_s: float) -> None:
        """For work that may outlast `self.timeout_s`. The next collective names any rank that is lost."""
        if self.world_size == 1:
            return
        with suppress(RuntimeError, TimeoutError):
            # The store counts the calls of all ranks, so each barrier has the next `world_size` numbers.
            wanted = -(-self.store.add("arrivals", 1) // self.world_size) * self.world_size
            deadline = time.monotonic() + timeout_s
            while (
                _call_with_timeout(self.timeout_s, lambda: self.store.add("arrivals", 0)) < wanted
                and time.monotonic() < deadline
            ):
                time.sleep(0.2)

    def check_same_weights(self, weights: torch.Tensor, update: int) -> None:
        if self.world_size == 1:
            return
        checksums = self.gather(weights_checksum(weights))
        usual = Counter(checksums).most_common(1)[0][0]
        if odd := [rank for rank, checksum in enumerate(checksums) if checksum != usual]:
            raise UserError(
                f"at update {update} the weights of {_names(odd)} differ from those of rank {checksums.index(usual)}",
                "Check that host's memory, GPU and library versions. Repeat the command to resume",
            )

    def _collective(self, call: Callable[[], object]) -> None:
        """NCCL can block without a deadline: in connecting, in any wait for the device, and in closing.

        So the collective runs in another thread, and this one waits for it with a timeout.
        """
        if self.world_size == 1:
            return
        if self._failures:
            raise self._failures[0]
        stream = torch.cuda.current_stream() if dist.is_initialized() and dist.get_backend() == "nccl" else None

        def run() -> None:
            if stream is not None:  # each thread has its own current device and stream
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            call()
            if stream is not None:
                stream.synchronize()

        try:
            _call_with_timeout(self.timeout_s, run)
        except (RuntimeError, TimeoutError) as error:
            self._failures.append(self._explain(error))
            _exit_soon(self._failures[0])
            raise self._failures[0] from None

    def _explain(self, error: Exception) -> UserError:
        text = " ".join(str(error).partition("\nException raised from")[0].split())
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or _LOCAL_FAULT.search(text):
            return UserError(
                f"rank {self.rank} failed on its own device: {text}",
                "If it ran out of memory, lower --max-duration; else check that host's GPU and driver. "
                "Repeat the command to go on from the last checkpoint",
            )
        absent = self._absent_ranks()
        if absent == []:
            return UserError(
                f"every rank is alive, but rank {self.rank} could not finish an exchange with the others: "
                + (text or f"it took over {self.timeout_s:g} s"),
                "Check the GPUs and the network; NCCL_DEBUG=INFO shows more. "
                "Repeat the command to go on from the last checkpoint",
            )
        who = _names(absent) if absent else "the host of rank 0"
        return UserError(
            f"{who} died, or did not answer within {self.timeout_s:g} s" + (f" ({text})" if text else ""),
            "Look at its host and its log. Repeat the command to go on from the last checkpoint, "
            "with a longer --rank-timeout if it was only slow",
        )

    def _absent_ranks(self) -> list[int] | None:
        """The ranks that do not answer, or None if the store does not. torchrun keeps it on the first rank's host."""
        counts: list[list[int]] = []

        def count() -> None:
            self.store.set(f"present/{self.rank}", "1")
            while not counts or len(counts[-1]) > 1:
                time.sleep(0.5)
                counts.append([rank for rank in range(self.world_size) if not self.store.check([f"present/{rank}"])])

        with suppress(RuntimeError, TimeoutError):
            _call_with_timeout(PROBE_TIMEOUT_S, count)
        return counts[-1] if counts else None


Work = Callable[[RankGroup, threading.Event], T]


def count_ranks(asked: int | None) -> tuple[int, int]:
    """The ranks in all, and on this host."""
    if under_torchrun():
        return int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    return asked or 1, asked or 1


def starts_children(world_size: int) -> bool:
    return world_size > 1 and not under_torchrun()


def launch(work: Work[T], world_size: int, timeout_s: float, fork: bool = False) -> T:
    """Run `work` on every rank, and return the first rank's result. Its event is set when a signal asks for a stop.

    Children are spawned, and get `work` pickled. With `fork` they share what this process has imported and read,
    but must stay off CUDA, which any library may have initialised here.
    """
    if starts_children(world_size):
        return _run_children(work, world_size, timeout_s, fork)
    stop = threading.Event()
    with on_stop_signals(stop.set):
        return work(_torchrun_ranks(timeout_s) if under_torchrun() else RankGroup(), stop)


def _torchrun_ranks(timeout_s: float) -> RankGroup:
    exit_with_parent(os.getppid())
    try:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_s)))
        store = dist.PrefixStore(_agree_on_attempt(store, rank, world_size, timeout_s), store)
    except dist.DistError as error:
        raise UserError(
            f"rank 0 did not answer within {timeout_s:g} s ({str(error).splitlines()[0]})",
            "Look at its host and its log",
        ) from None
    return RankGroup(
        rank, world_size, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), store, timeout_s
    )


def _agree_on_attempt(store: dist.Store, rank: int, world_size: int, timeout_s: float) -> str:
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


def _run_children(work: Work[T], world_size: int, timeout_s: float, fork: bool) -> T:
    """This process forwards stop signals to the ranks, and reports their first error."""
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    context = multiprocessing.get_context("fork") if fork else multiprocessing.get_context("spawn")
    if not fork:
        resource_tracker.ensure_running()  # now, because starting it unblocks signals
    children: dict[Connection, BaseProcess] = {}
    stop = threading.Event()

    def pass_on_stop() -> None:
        stop.set()
        for child in children.values():
            if child.pid and child.is_alive():
                os.kill(child.pid, signal.SIGUSR1)

    with tempfile.TemporaryDirectory() as folder, on_stop_signals(pass_on_stop):
        try:
            with blocking_stop_signals():  # children inherit the mask, so no signal kills one that is starting
                for rank in range(world_size):
                    reader, writer = context.Pipe(duplex=False)
                    arguments = (work, rank, world_size, timeout_s, f"{folder}/store", writer, os.getpid())
                    children[reader] = context.Process(target=_run_child, args=arguments, name=f"rank {rank}")
                    children[reader].start()
                    writer.close()
            if stop.is_set():
                pass_on_stop()
            return cast(T, _first_result(children))
        finally:
            for child in children.values():
                if child.pid:
                    child.kill()
                    child.join()


def _run_child(
    work: Work[T], rank: int, world_size: int, timeout_s: float, store_path: str, pipe: Connection, launcher_pid: int
) -> None:
    exit_with_parent(launcher_pid)
    os.dup2(2, 1)  # standard output is for the launcher's result, and NCCL logs there
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    ranks = RankGroup(rank, world_size, rank, world_size, dist.FileStore(store_path, -1), timeout_s)
    try:
        pipe.send(work(ranks, stop))
    except (UserError, OSError) as error:
        pipe.send(error)
        time.sleep(timeout_s)  # wait for the launcher's kill; if this rank exited, the others would report it as lost


def _first_result(children: dict[Connection, BaseProcess]) -> object:
    results: dict[Connection, object] = {}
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
    hint = "If the host ran out of memory, lower --max-duration or --num-workers. " * (status == -signal.SIGKILL)
    return UserError(
        f"{child.name} {describe_exit(status)}", f"{hint}Repeat the command to go on from the last checkpoint"
    )


def _call_with_timeout(timeout_s: float, call: Callable[[], T]) -> T:
    """On a timeout this raises TimeoutError, and the call keeps running in its daemon thread."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(timeout_s)


def _exit_soon(error: UserError) -> None:
    """Make sure that the process ends: a collective that is stuck on the device would block torch's destructors."""

    def exit_now() -> None:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(2)

    def give_up() -> None:
        time.sleep(_SHUTDOWN_S)
        say(f"error: {error}")
        exit_now()

    atexit.register(exit_now)
    threading.Thread(target=give_up, daemon=True).start()


def weights_checksum(weights: torch.Tensor) -> int:
    """Integer addition is exact in any order, so equal bits give equal sums with any number of threads."""
    return int(weights.view(torch.int32).sum(dtype=torch.int32))


def _names(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
