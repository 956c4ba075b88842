"""The memory caps of a run. `--max-duration auto` finds the largest micro-batch that fits, on the corpus's worst."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from zipcore.compiling import is_compiler_error
from zipcore.training.hardware import Hardware, is_out_of_memory
from zipcore.training.microbatches import MicroBatch
from zipcore.training.planner import Draws
from zipcore.training.ranks import Ranks
from zipcore.training.setup import Run
from zipcore.training.share import ShareRunner
from zipcore.training.state import MemoryCaps
from zipcore.training.task import Step
from zipcore.zipformer.regularisers import Regularisation

_USABLE_SHARE = 0.85  # the rest is for fragmentation, and for batches whose shapes the trials did not have
_PEAK_OVER_SAVED = 3.0
_CLOSE_ENOUGH = 1.1
_FLAGS_OF_MEMORY = ("max_duration", "accum_grad", "quadratic_duration", "checkpoint_activations")


def settle_caps(run: Run, runner: ShareRunner, ranks: Ranks) -> list[str]:
    """Give the runner the saved caps if they still hold, or else start afresh. Returns lines for the log."""
    settings, hardware, notes = run.settings, runner.hardware, []
    holds_for = {
        "ranks": ranks.gather(f"{hardware.device.type} with {hardware.memory_bytes / 2**30:.0f} GiB"),
        "precision": hardware.precision,
        "path": runner.model.get_submodule("encoder").path_name,
        "batch_duration": run.state.schedule.batch_s,
        **{name: getattr(settings, name) for name in _FLAGS_OF_MEMORY},
    }
    if run.state.caps.holds_for != holds_for:
        run.state.caps = MemoryCaps(holds_for, None, [None] * ranks.world_size)
    caps = run.state.caps
    if settings.finds_max_duration(hardware.device.type):
        verb = "keeps" if caps.found_s else "chose"
        enough_s = 1.5 * run.state.schedule.batch_s / ranks.world_size
        caps.found_s = caps.found_s or min(ranks.gather(find_max_duration(runner, enough_s)))
        runner.layout = replace(run.layout, max_duration_s=caps.found_s)
        notes.append(f"--max-duration auto {verb} {caps.found_s:g} s")
    runner.lowered_cap_s = caps.lowered_s[ranks.rank]
    return notes + [
        f"rank {rank} keeps to --max-duration {cap_s:.0f}, where it last had enough memory"
        for rank, cap_s in enumerate(caps.lowered_s)
        if cap_s
    ]


def find_max_duration(runner: ShareRunner, enough_s: float) -> float:
    """Never more than `enough_s`, which holds a rank's whole share.

    The trials run the path that training takes, so that must be compiled by now, and every regulariser fires in them.
    """
    source = runner.task.items("train")
    heaviest = [Draws.of(source, items) for items in runner.task.heaviest_items()]
    budget_bytes = _USABLE_SHARE * _free_for_activations(runner.hardware, runner.grads)
    fits_s = trying_s = max(float(runner.layout.costs_s(draws.lengths).max()) for draws in heaviest)
    fails_s = math.inf
    while True:
        needed_bytes = max(_try(runner, draws, trying_s) for draws in heaviest)
        if needed_bytes <= budget_bytes:
            fits_s = trying_s
            # A host does not refuse memory but kills for it, so each trial must be known to fit beforehand.
            growth = min(2.0, budget_bytes / max(needed_bytes, 1.0))
            trying_s = min(fits_s * growth, enough_s, math.sqrt(fits_s * fails_s))
        else:
            fails_s = trying_s
            trying_s = math.sqrt(fits_s * fails_s)
        if trying_s <= fits_s or (trying_s < _CLOSE_ENOUGH * fits_s and trying_s != enough_s):
            return float(math.ceil(fits_s) if fits_s >= enough_s else max(1, math.floor(fits_s)))


def _try(runner: ShareRunner, heaviest: Draws, cap_s: float) -> float:
    """The bytes that a micro-batch of these items needs; infinite if it runs out, or its code fails to compile."""
    count = max(1, int(cap_s / runner.layout.costs_s(heaviest.lengths).max()))
    draws = heaviest[np.arange(count) % len(heaviest)]
    batch = runner.task.load("train", draws)
    if not batch.arrays:
        return 0.0
    saved: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    on_gpu = runner.hardware.device.type == "cuda"
    runner.clear_grads()
    counting: AbstractContextManager[object] = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    before_bytes = 0
    if on_gpu:  # Its allocator counts everything, also the temporary tensors of compiled code.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        counting, before_bytes = nullcontext(), torch.cuda.memory_reserved()
    step = Step(Regularisation(0.0, 0, every_rule_fires=True))
    try:
        with counting:
            runner.forward_backward(MicroBatch((0,), draws), batch, step, 1.0, 0)
    except Exception as error:
        if not (is_out_of_memory(error) or (runner.working and is_compiler_error(error))):
            raise
        return math.inf
    return torch.cuda.max_memory_reserved() - before_bytes if on_gpu else _PEAK_OVER_SAVED * sum(saved.values())


def _free_for_activations(hardware: Hardware, grads: Tensor) -> float:
    if hardware.device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] - 2 * grads.nbytes  # an optimiser may not have made its state yet
    return hardware.memory_bytes / 2 - 5 * grads.nbytes
