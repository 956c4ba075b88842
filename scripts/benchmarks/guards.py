"""The share of a real update that goes to the guards: fault flags, finite check, loss monitor and checksum."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import ParamSpec, TypeVar
from unittest.mock import patch

from scripts.benchmarks.processes import in_own_process
from scripts.benchmarks.real_run import labelled_corpus, pretrain
from zipssl.data.loader import PendingBatches
from zipssl.data.sampler import PlannedUpdate
from zipssl.train.distributed import weights_checksum
from zipssl.train.divergence import LossMonitor
from zipssl.train.loop import CHECKSUM_INTERVAL, Trainer
from zipssl.train.state import TrainState

P = ParamSpec("P")
T = TypeVar("T")
_UPDATES, _WARMUP_UPDATES = 9, 4
_GUARDS = ((Trainer, "_all_reduce"), (LossMonitor, "after_loading"), (LossMonitor, "after_update"))


def measure() -> dict[str, list[float]]:
    with labelled_corpus() as corpus:
        return {
            "guards": in_own_process(_shares, corpus, "base"),
            "guards_tiny": in_own_process(_shares, corpus, "tiny"),
        }


def _shares(corpus: Path, model: str) -> list[float]:
    update, spent_s, shares = Trainer.update, [], []

    def timed(function: Callable[P, T], sign: int = 1) -> Callable[P, T]:
        def call(*arguments: P.args, **options: P.kwargs) -> T:
            start = time.perf_counter()
            result = function(*arguments, **options)
            spent_s.append(sign * (time.perf_counter() - start))
            return result

        return call

    def accounted(trainer: Trainer, planned: PlannedUpdate, pending: PendingBatches) -> dict[str, float]:
        spent_s.clear()
        totals = timed(update)(trainer, planned, pending)
        timed(weights_checksum)(trainer.state.flat.values)  # only runs with several ranks compute it
        *guards_s, update_s, checksum_s = spent_s
        shares.append((sum(guards_s) + checksum_s / CHECKSUM_INTERVAL) / update_s)
        return totals

    with ExitStack() as stack:
        for owner, name in _GUARDS:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        # This part of `_all_reduce` is the optimiser's own work. The finite check only looks at its result.
        stack.enter_context(patch.object(TrainState, "grad_norms", timed(TrainState.grad_norms, sign=-1)))
        stack.enter_context(patch.object(Trainer, "update", accounted))
        pretrain(corpus, f"--model {model} --batch-duration 55 --num-updates {_UPDATES}")
    return shares[_WARMUP_UPDATES:]
