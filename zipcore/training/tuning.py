"""Putting a run on its tuned path, and taking it off again if that fails its check on this device."""

from itertools import islice
from typing import Any

import numpy as np
import torch

from zipcore.compiling import describe_error
from zipcore.errors import UserError
from zipcore.messages import say
from zipcore.training.agreement import compare_optimizers, compare_with_plain
from zipcore.training.hardware import is_out_of_memory
from zipcore.training.learner import Learner
from zipcore.training.planner import Draws, Position
from zipcore.training.ranks import Ranks
from zipcore.training.setup import Run
from zipcore.training.share import ShareRunner
from zipcore.zipformer.compiled.path import CompiledPath

_LONGEST_COMPILING_S = 3600.0
_UPDATES_SEARCHED = 10  # for a batch whose audio can be read


def use_compiled_path(runner: ShareRunner, learner: Learner) -> None:
    """Nothing is compiled until the first batch."""
    encoder: Any = runner.model.encoder
    encoder.compiled_path = CompiledPath(encoder.stacks, learner.flat.values, learner.flat.grads, runner.hardware.dtype)
    runner.working = encoder.compiled_path.working


def check_tuned_path(run: Run, runner: ShareRunner, learner: Learner, ranks: Ranks) -> list[tuple[str, str]]:
    """If the check fails on any rank, all of them take the plain path. Returns the kinds and texts of events."""
    name = runner.model.get_submodule("encoder").path_name
    if name == "compiled" and ranks.is_first:
        say("compiling, which takes minutes unless an earlier run has filled the cache; --compile 0 skips it")
    fault = doubt = None
    try:
        if learner.is_compiled and learner.optimizer_name == "scaled-adam":
            fault = compare_optimizers(learner.flat.groups["encoder"])
        if name != "plain":
            fault = fault or _first_fault(run, runner)
    except _Unchecked as reason:
        doubt = str(reason)
    except Exception as error:  # The compiler, and a torch that has changed, raise errors of any type.
        fault = f"it raised {describe_error(error)}"
    _check_device_survived(runner.hardware.device, fault)
    if name == "compiled":  # A host whose cache is empty takes far longer than the others.
        ranks.wait_for_all(_LONGEST_COMPILING_S)
    faults, doubts = zip(*ranks.gather((fault, doubt)), strict=True)
    for rank, text in enumerate(faults):
        if text:
            runner.take_plain_path()
            learner.stop_compiling()
            return [
                ("fallback", f"every rank takes the slower plain path, as the {name} one failed on rank {rank}: {text}")
            ]
    return [("notice", f"the {name} path was not compared with the plain one: {text}") for text in set(doubts) if text]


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


class _Unchecked(Exception):
    pass


def _first_fault(run: Run, runner: ShareRunner) -> str | None:
    """Every rank, and every resume, checks the run's first batch: the compiler tunes its code to the sizes it sees."""
    for update in islice(run.planner().updates(Position()), _UPDATES_SEARCHED):
        draws = _trial_draws(update.draws, run, runner)
        while len((batch := run.task.load("train", draws)).arrays.get("frame_mask", ())) >= min(2, len(draws)):
            try:
                return compare_with_plain(runner, batch).fault
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if len(draws) < 4:
                raise _Unchecked("the plain one does not fit in memory")
            draws = draws[: len(draws) // 2]
    raise _Unchecked("the audio of the first updates cannot be read")


def _trial_draws(draws: Draws, run: Run, runner: ShareRunner) -> Draws:
    """The plain path needs several times the memory, so this takes the shortest utterances, and on a CPU only two."""
    draws = draws[np.argsort(draws.lengths, kind="stable")]
    cap_s = min(run.layout.max_duration_s, run.task.recipe.max_duration_s)
    count = int((run.layout.costs_s(draws.lengths) * np.arange(1, len(draws) + 1) <= cap_s).sum())
    count = min(count, 2) if runner.hardware.device.type == "cpu" else count
    return draws[np.arange(max(count, 2 if runner.working else 1)) % len(draws)]
