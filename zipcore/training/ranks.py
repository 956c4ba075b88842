"""The ranks of a run, what they do together, and finding the one that did not turn up."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zipcore.errors import UserError

T = TypeVar("T")
ROLL_CALL_S = 10.0


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: Any = None
    timeout_s: float = 0.0

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def join(self, device: torch.device) -> None:
        if self.world_size > 1:
            # Otherwise NCCL's watchdog aborts the process on a timeout, before it can name anyone.
            os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
            backend = "nccl" if device.type == "cuda" else "gloo"
            timeout = timedelta(seconds=self.timeout_s)
            with self._naming_absentees():
                dist.init_process_group(backend, None, timeout, self.world_size, self.rank, self.store)

    def leave(self) -> None:
        if self.world_size > 1:
            self.gather(None)
            dist.destroy_process_group()

    def sum_(self, tensor: torch.Tensor) -> None:
        if self.world_size > 1:
            with self._naming_absentees():
                dist.all_reduce(tensor)

    def copy_from_first_(self, tensor: torch.Tensor) -> None:
        if self.world_size > 1:
            with self._naming_absentees():
                dist.broadcast(tensor, 0)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            with self._naming_absentees():
                dist.all_gather_object(values, value)
        return values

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

    @contextmanager
    def _naming_absentees(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            absent = self._roll_call()
            who = _names(absent) if absent else f"another rank ({str(error).splitlines()[0]})"
            raise UserError(
                f"{who} died, or did not answer within {self.timeout_s:g} s",
                "Look at its host and its log. Repeat the command to go on from the last checkpoint, "
                "with a longer --rank-timeout if it was only slow",
            ) from None

    def _roll_call(self) -> list[int]:
        absent: list[int] = []
        deadline = time.monotonic() + ROLL_CALL_S
        with suppress(RuntimeError):  # the store may have gone with its host
            self.store.set(f"present/{self.rank}", "1")
            while time.monotonic() < deadline:
                time.sleep(0.5)
                absent = [rank for rank in range(self.world_size) if not self.store.check([f"present/{rank}"])]
                if len(absent) <= 1:
                    break
        return absent


def weights_checksum(weights: torch.Tensor) -> int:
    """Integer addition is exact in any order, so equal bits give equal sums with any number of threads."""
    return int(weights.view(torch.int32).sum(dtype=torch.int32))


def _names(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
