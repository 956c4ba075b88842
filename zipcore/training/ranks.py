"""The ranks of a run, what they do together, and finding the one that did not turn up."""

import atexit
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zipcore.errors import UserError
from zipcore.messages import say

T = TypeVar("T")
ROLL_CALL_S = 10.0
_WIND_UP_S = 60.0  # after a failed collective, for finishing a checkpoint and giving the message
# How torch and NCCL word a fault of this rank's own device or memory. CUDA reports one late, often in a collective.
_OWN_FAULT = re.compile(r"cuda (\w+ )?(error|failure)|out of memory|can't allocate memory", re.IGNORECASE)


@dataclass(frozen=True)
class Ranks:
    """Each collective returns once the device has finished it, or raises a UserError within `timeout_s`.

    After such an error the process has to end, and does so with status 2.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: Any = None
    timeout_s: float = 0.0
    _failures: list[UserError] = field(default_factory=list, init=False, compare=False)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def join(self, device: torch.device) -> None:
        # This starts no watchdog, which would abort the process on a timeout, before it can name anyone.
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
        # NCCL takes all of its buffers in the first collective, and none later, when micro-batches fill the GPU.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        backend = "nccl" if device.type == "cuda" else "gloo"
        timeout = timedelta(seconds=self.timeout_s)
        self._together(lambda: dist.init_process_group(backend, None, timeout, self.world_size, self.rank, self.store))

    def leave(self) -> None:
        self.gather(None)
        self._together(dist.destroy_process_group)

    def sum_(self, tensor: torch.Tensor) -> None:
        self._together(lambda: dist.all_reduce(tensor))

    def copy_from_first_(self, tensor: torch.Tensor) -> None:
        self._together(lambda: dist.broadcast(tensor, 0))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        self._together(lambda: dist.all_gather_object(values, value))
        return values

    def wait_for_all(self, timeout_s: float) -> None:
        """For work that may outlast `self.timeout_s`. The next collective names any rank that is lost."""
        if self.world_size == 1:
            return
        with suppress(RuntimeError, TimeoutError):
            # The store counts the calls of all ranks, so each meeting has the next `world_size` numbers.
            wanted = -(-self.store.add("arrivals", 1) // self.world_size) * self.world_size
            deadline = time.monotonic() + timeout_s
            while (
                _within(self.timeout_s, lambda: self.store.add("arrivals", 0)) < wanted and time.monotonic() < deadline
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

    def _together(self, collective: Callable[[], object]) -> None:
        """NCCL can block without a deadline: in connecting, in any wait for the device, and in closing.

        So the collective and the wait for it have a thread, which this one can give up on.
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
            collective()
            if stream is not None:
                stream.synchronize()

        try:
            _within(self.timeout_s, run)
        except (RuntimeError, TimeoutError) as error:
            self._failures.append(self._explain(error))
            _exit_soon(self._failures[0])
            raise self._failures[0] from None

    def _explain(self, error: Exception) -> UserError:
        text = " ".join(str(error).partition("\nException raised from")[0].split())
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or _OWN_FAULT.search(text):
            return UserError(
                f"rank {self.rank} failed on its own device: {text}",
                "If it ran out of memory, lower --max-duration; else check that host's GPU and driver. "
                "Repeat the command to go on from the last checkpoint",
            )
        absent = self._roll_call()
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

    def _roll_call(self) -> list[int] | None:
        """The ranks that do not answer, or None if the store does not. torchrun keeps it on the first rank's host."""
        counts: list[list[int]] = []

        def count() -> None:
            self.store.set(f"present/{self.rank}", "1")
            while not counts or len(counts[-1]) > 1:
                time.sleep(0.5)
                counts.append([rank for rank in range(self.world_size) if not self.store.check([f"present/{rank}"])])

        with suppress(RuntimeError, TimeoutError):
            _within(ROLL_CALL_S, count)
        return counts[-1] if counts else None


def _within(timeout_s: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call behind, if it takes longer."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(timeout_s)


def _exit_soon(error: UserError) -> None:
    """A collective that is stuck on the device would hold up the destructors of torch, or any other clean-up."""

    def exit_now() -> None:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(2)

    def give_up() -> None:
        time.sleep(_WIND_UP_S)
        say(f"error: {error}")
        exit_now()

    atexit.register(exit_now)
    threading.Thread(target=give_up, daemon=True).start()


def weights_checksum(weights: torch.Tensor) -> int:
    """Integer addition is exact in any order, so equal bits give equal sums with any number of threads."""
    return int(weights.view(torch.int32).sum(dtype=torch.int32))


def _names(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
