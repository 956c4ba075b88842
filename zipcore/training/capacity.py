"""`--max-duration auto`: the largest micro-batch that fits, found by trying the corpus's worst."""

import math
import os
import resource
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zipcore.training.hardware import Hardware, is_out_of_memory
from zipcore.training.microbatches import MicroBatch
from zipcore.training.planner import Draws
from zipcore.training.share import ShareRunner
from zipcore.training.task import Step
from zipcore.zipformer.regularisers import Regularisation

_USABLE_SHARE = 0.85  # the rest is for fragmentation, and for regularisers that did not fire in the trial
_PEAK_OVER_SAVED = 3.0
_CLOSE_ENOUGH = 1.1


def find_max_duration(runner: ShareRunner, enough_s: float) -> float:
    """Never more than `enough_s`, which holds a rank's whole share."""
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
    """The bytes that a micro-batch of these items needs; infinite if it runs out."""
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
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved() if on_gpu else 0
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            runner.forward_backward(MicroBatch((0,), draws), batch, Step(Regularisation(0.0, 0)), 1.0, 0)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return math.inf
    return torch.cuda.max_memory_reserved() - before_bytes if on_gpu else _PEAK_OVER_SAVED * sum(saved.values())


def _free_for_activations(hardware: Hardware, grads: Tensor) -> float:
    if hardware.device.type == "cuda":
        return torch.cuda.mem_get_info()[0] - 2 * grads.nbytes  # an optimiser may not have made its state yet
    # The host's size, not what is free just now: the same command should find the same cap.
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    share_bytes = min(limits) / hardware.local_ranks
    address_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(share_bytes, address_limit if address_limit > 0 else math.inf) / 2 - 5 * grads.nbytes
