"""Recovery from a real out-of-memory error, caused by limiting the allocator."""

import resource
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from zipssl.data.loader import PendingBatches
from zipssl.data.sampler import PlannedUpdate
from zipssl.tools.selftest.context import CheckContext
from zipssl.tools.selftest.results import CheckFailed, CheckSkipped, Figures
from zipssl.tools.selftest.runs import new_run, open_trainer, preloaded, small_model, train
from zipssl.train.loop import Trainer
from zipssl.train.metrics import EVENTS_NAME, read_lines

# A rank's share of an update needs several times the memory that is left, and a tenth of it fits easily.
_SHARE_S = {"cpu": 80, "cuda": 640}
_LEFT_BYTES_PER_S = 500_000
_PIECES = 10
_TOLERANCES = {"fp32": 1e-2, "fp16": 0.1, "bf16": 0.1}  # a GPU's fp32 convolutions are in TF32
_PROCESS_SIZE = Path("/proc/self/statm")


def recovers(context: CheckContext) -> Figures:
    """The update that ran out of memory must have the gradient of a run that never did."""
    if context.device_type == "cpu" and not _PROCESS_SIZE.exists():
        raise CheckSkipped("only Linux lets a process limit its own memory")
    share_s = _SHARE_S[context.device_type]
    # The waveform front end needs much memory for little audio. Regularisers would differ between the two runs.
    flags = f"{small_model(context)} --frontend waveform --regularisers 0 --num-updates 2 --num-workers 0"
    flags += f" --batch-duration {share_s * context.ranks.world_size} --max-duration {share_s / _PIECES}"
    gradients: list[Tensor] = []
    for trainer_class in (Trainer, _OverloadedTrainer):
        run = new_run(context, "pretrain", f"memory-{len(gradients)}", flags)
        with open_trainer(context, run, trainer_class) as trainer:
            train(context, trainer)
            gradients.append(trainer.state.flat.grads.clone())
    expected, found = gradients
    error = float((found - expected).norm() / expected.norm())
    if not error <= _TOLERANCES[context.hardware.precision]:
        raise CheckFailed(f"after running out of memory, the update's gradient is off by {error:.2g} of its size")
    retries = sum("out of memory" in str(event["text"]) for event in read_lines(run.exp_dir.path / EVENTS_NAME))
    if context.ranks.is_first and not retries:
        raise CheckFailed(f"{share_s} s of audio went through a memory limit that should have stopped it")
    return {"retries": retries, "gradient_error": error}


class _OverloadedTrainer(Trainer):
    """The first update runs in small micro-batches, to fill any caches. The second runs whole, under a limit."""

    def update(self, update: PlannedUpdate, pending: PendingBatches) -> dict[str, float]:
        device, accumulator = self.hardware.device, self.accumulator
        if update.after.update == 1:
            totals = super().update(update, pending)
            accumulator.batcher = replace(accumulator.batcher, max_duration_s=2 * _SHARE_S[device.type])
            return totals
        pending, limit, forward_backward = preloaded(pending), ExitStack(), accumulator.forward_backward

        def then_lift_limit(*arguments: object) -> Tensor:
            with limit:
                return forward_backward(*arguments)  # type: ignore[arg-type]

        # On a CPU the limit also binds libraries that cannot report reaching it, so it is lifted after the first pass.
        if device.type == "cpu":
            vars(accumulator).update(forward_backward=then_lift_limit)
        with limit:
            _limit_memory(device, _LEFT_BYTES_PER_S * _SHARE_S[device.type], until=limit)
            return super().update(update, pending)


def _limit_memory(device: torch.device, left_bytes: int, until: ExitStack) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        limit_bytes = torch.cuda.memory_reserved(device) + left_bytes
        until.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
        torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info(device)[1], device)
    else:
        limits = resource.getrlimit(resource.RLIMIT_AS)
        size_bytes = int(_PROCESS_SIZE.read_text().split()[0]) * resource.getpagesize()
        until.callback(resource.setrlimit, resource.RLIMIT_AS, limits)
        resource.setrlimit(resource.RLIMIT_AS, (size_bytes + left_bytes, limits[1]))
