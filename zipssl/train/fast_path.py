"""Checking a run's fast path on its first batch, and falling back to the plain one."""

from itertools import islice

import numpy as np
import torch

from zipssl.compiling import describe_error
from zipssl.data.sampler import SampledItems, SamplerState
from zipssl.errors import UserError
from zipssl.messages import say
from zipssl.train.distributed import RankGroup
from zipssl.train.hardware import is_out_of_memory
from zipssl.train.parity import compare_optimizers, compare_with_plain
from zipssl.train.setup import Run
from zipssl.train.state import TrainState
from zipssl.train.step import GradAccumulator

_LONGEST_COMPILING_S = 3600.0
_UPDATES_SEARCHED = 10  # for a batch whose audio can be read


def check_fast_path(
    run: Run, accumulator: GradAccumulator, state: TrainState, ranks: RankGroup
) -> list[tuple[str, str]]:
    """If the check fails on any rank, all of them take the plain path. Returns the kinds and texts of events."""
    name = accumulator.model.encoder.path_name
    if name == "compiled" and ranks.is_first:
        say("compiling, which takes minutes unless an earlier run has filled the cache; --compile 0 skips it")
    fault = unchecked = None
    try:
        if state.is_compiled and run.progress.schedule.optimizer == "scaled-adam":
            fault = compare_optimizers(state.flat.groups["encoder"])
        if name != "plain":
            fault = fault or _compare_first_batch(run, accumulator)
    except _CannotCompare as reason:
        unchecked = str(reason)
    except Exception as error:  # The compiler, or a newer torch, can raise any type of error.
        fault = f"it raised {describe_error(error)}"
    _check_device_survived(accumulator.hardware.device, fault)
    if name == "compiled":  # A host whose cache is empty takes far longer than the others.
        ranks.long_barrier(_LONGEST_COMPILING_S)
    faults, reasons = zip(*ranks.gather((fault, unchecked)), strict=True)
    for rank, text in enumerate(faults):
        if text:
            state.take_plain_path()
            return [
                ("fallback", f"every rank takes the slower plain path, as the {name} one failed on rank {rank}: {text}")
            ]
    return [("notice", f"the {name} path was not compared with the plain one: {text}") for text in set(reasons) if text]


def _check_device_survived(device: torch.device, fault: str | None) -> None:
    """After an error inside a kernel, CUDA refuses all further work in the process."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError as error:
            raise UserError(
                f"the GPU failed on the compiled path's first batch: {fault or describe_error(error)}",
                "Give --compile 0 to take the plain path; if that fails too, check the GPU and its driver",
            ) from error


class _CannotCompare(Exception):
    pass


def _compare_first_batch(run: Run, accumulator: GradAccumulator) -> str | None:
    """The compiler tunes its code to the first sizes that it sees, so every rank and resume uses the same batch."""
    dataset = run.task.datasets["train"]
    for update in islice(run.sampler().updates(SamplerState()), _UPDATES_SEARCHED):
        sampled = _trial_items(update.sampled, run, accumulator)
        while len((batch := dataset.load(sampled)).arrays.get("frame_mask", ())) >= min(2, len(sampled)):
            try:
                return compare_with_plain(accumulator, batch).fault
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if len(sampled) < 4:
                raise _CannotCompare("the plain one does not fit in memory")
            sampled = sampled[: len(sampled) // 2]
    raise _CannotCompare("the audio of the first updates cannot be read")


def _trial_items(sampled: SampledItems, run: Run, accumulator: GradAccumulator) -> SampledItems:
    """The plain path needs several times the memory, so this takes the shortest utterances, and on a CPU only two."""
    sampled = sampled[np.argsort(sampled.lengths, kind="stable")]
    cap_s = min(run.batcher.max_duration_s, run.task.defaults.max_duration_s)
    count = int((run.batcher.costs_s(sampled.lengths) * np.arange(1, len(sampled) + 1) <= cap_s).sum())
    count = min(count, 2) if accumulator.hardware.device.type == "cpu" else count
    return sampled[np.arange(max(count, 2 if accumulator.is_compiled else 1)) % len(sampled)]
