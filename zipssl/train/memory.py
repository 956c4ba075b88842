"""The memory caps of a run. `--max-duration auto` finds the largest micro-batch that fits, by trial."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from zipssl.compiling import is_compiler_error
from zipssl.data.microbatches import MicroBatch
from zipssl.data.sampler import SampledItems
from zipssl.models.regularisers import Regularisation
from zipssl.train.distributed import RankGroup
from zipssl.train.hardware import Hardware, is_out_of_memory
from zipssl.train.progress import MemoryCaps
from zipssl.train.setup import Run
from zipssl.train.step import GradAccumulator
from zipssl.train.task import StepContext

_USABLE_SHARE = 0.85  # the rest is for fragmentation, and for batches whose shapes the trials did not have
_PEAK_OVER_SAVED = 3.0  # on a CPU, peak memory is estimated as this many times the tensors saved for backward
_CLOSE_ENOUGH = 1.1  # the search ends when the next trial would be less than this many times larger
_FLAGS_OF_MEMORY = ("max_duration", "accum_grad", "quadratic_duration", "checkpoint_activations")


def choose_caps(run: Run, accumulator: GradAccumulator, ranks: RankGroup) -> list[str]:
    """Apply the saved caps, or find new ones if the hardware or the flags have changed. Returns lines for the log."""
    settings, hardware, notes = run.settings, accumulator.hardware, []
    holds_for = {
        "ranks": ranks.gather(f"{hardware.device.type} with {hardware.memory_bytes / 2**30:.0f} GiB"),
        "precision": hardware.precision,
        "path": accumulator.model.encoder.path_name,
        "batch_duration": run.progress.schedule.batch_s,
        **{name: getattr(settings, name) for name in _FLAGS_OF_MEMORY},
    }
    if run.progress.caps.holds_for != holds_for:
        run.progress.caps = MemoryCaps(holds_for, None, [None] * ranks.world_size)
    caps = run.progress.caps
    if settings.finds_max_duration(hardware.device.type):
        verb = "keeps" if caps.found_s else "chose"
        enough_s = 1.5 * run.progress.schedule.batch_s / ranks.world_size
        caps.found_s = caps.found_s or min(ranks.gather(find_max_duration(accumulator, enough_s)))
        accumulator.batcher = replace(run.batcher, max_duration_s=caps.found_s)
        notes.append(f"--max-duration auto {verb} {caps.found_s:g} s")
    accumulator.lowered_cap_s = caps.lowered_s[ranks.rank]
    return notes + [
        f"rank {rank} keeps to --max-duration {cap_s:.0f}, where it last had enough memory"
        for rank, cap_s in enumerate(caps.lowered_s)
        if cap_s
    ]


def find_max_duration(accumulator: GradAccumulator, enough_s: float) -> float:
    """Never more than `enough_s`, which holds a rank's whole part of an update.

    The trials run the path that training takes, so that must be compiled by now, and every regulariser fires in them.
    """
    dataset = accumulator.task.datasets["train"]
    heaviest = [SampledItems.of(dataset, items) for items in dataset.heaviest_items()]
    budget_bytes = _USABLE_SHARE * _free_for_activations(accumulator.hardware, accumulator.grads)
    fits_s = trying_s = max(float(accumulator.batcher.costs_s(sampled.lengths).max()) for sampled in heaviest)
    fails_s = math.inf
    while True:
        needed_bytes = max(_try(accumulator, sampled, trying_s) for sampled in heaviest)
        if needed_bytes <= budget_bytes:
            fits_s = trying_s
            # On a CPU, running out of memory kills the process, so only try sizes that are predicted to fit.
            growth = min(2.0, budget_bytes / max(needed_bytes, 1.0))
            trying_s = min(fits_s * growth, enough_s, math.sqrt(fits_s * fails_s))
        else:
            fails_s = trying_s
            trying_s = math.sqrt(fits_s * fails_s)
        if trying_s <= fits_s or (trying_s < _CLOSE_ENOUGH * fits_s and trying_s != enough_s):
            return float(math.ceil(fits_s) if fits_s >= enough_s else max(1, math.floor(fits_s)))


def _try(accumulator: GradAccumulator, heaviest: SampledItems, cap_s: float) -> float:
    """The bytes that a micro-batch of these items needs; infinite if it runs out, or its code fails to compile."""
    count = max(1, int(cap_s / accumulator.batcher.costs_s(heaviest.lengths).max()))
    sampled = heaviest[np.arange(count) % len(heaviest)]
    batch = accumulator.task.datasets["train"].load(sampled)
    if not batch.arrays:
        return 0.0
    saved: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    on_gpu = accumulator.hardware.device.type == "cuda"
    accumulator.clear_grads()
    counting: AbstractContextManager[object] = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    before_bytes = 0
    if on_gpu:  # Its allocator counts everything, also the temporary tensors of compiled code.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        counting, before_bytes = nullcontext(), torch.cuda.memory_reserved()
    step = StepContext(Regularisation(0.0, 0, every_rule_fires=True))
    try:
        with counting:
            accumulator.forward_backward(MicroBatch((0,), sampled), batch, step, 1.0, 0)
    except Exception as error:
        if not (is_out_of_memory(error) or (accumulator.is_compiled and is_compiler_error(error))):
            raise
        return math.inf
    return torch.cuda.max_memory_reserved() - before_bytes if on_gpu else _PEAK_OVER_SAVED * sum(saved.values())


def _free_for_activations(hardware: Hardware, grads: Tensor) -> float:
    if hardware.device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] - 2 * grads.nbytes  # an optimiser may not have made its state yet
    return hardware.memory_bytes / 2 - 5 * grads.nbytes
