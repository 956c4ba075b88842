"""One rank's share of an update or a validation, which survives running out of memory."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from zipcore.devices import autocast
from zipcore.keys import keyed_seed
from zipcore.training.hardware import Hardware, is_out_of_memory
from zipcore.training.loader import Loaded, Loader
from zipcore.training.microbatches import Layout, MicroBatch
from zipcore.training.planner import Draws
from zipcore.training.task import Batch, Split, Step, Task

_CAP_AFTER_FAILURE = 0.7  # of the cost that did not fit


@dataclass
class Outcome:
    sums: Tensor  # in the order of the task's `sum_names`
    done: list[tuple[MicroBatch, Batch, Tensor]] = field(default_factory=list)  # with each one's sums
    skipped: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class ShareRunner:
    def __init__(
        self, task: Task, model: nn.Module, grads: Tensor, hardware: Hardware, loader: Loader, layout: Layout, rank: int
    ) -> None:
        self.task, self.model, self.hardware, self.layout = task, model, hardware, layout
        self.grads = grads
        self._loader, self._rank = loader, rank
        self._own_layout: Layout | None = None  # set once this rank has run out of memory

    def share(self, draws: Draws) -> list[MicroBatch]:
        return [piece for part in self.layout.share(draws, self._rank) for piece in self._fitting(part)]

    def clear_grads(self) -> None:
        """Call this before the first backward pass on the present weights."""
        self.grads.zero_()

    def run(self, split: Split, loaded: Loaded, step: Step, loss_scale: float | None, seed: int) -> Outcome:
        """Backpropagate the summed loss times `loss_scale` into `grads`; with None, only score."""
        loaded = self._refitted(split, loaded)
        too_long: dict[str, str] = {}
        warnings: list[str] = []
        while True:
            outcome = Outcome(self.grads.new_zeros(len(self.task.sum_names)), skipped=dict(too_long), warnings=warnings)
            failed = self._attempt(loaded, step, loss_scale, seed, outcome)
            if failed is None:
                return outcome
            # A backward pass that fails midway has left part of its gradient behind, so the whole share is redone.
            torch.cuda.empty_cache()
            part, batch = failed
            cost_s = self.layout.padded_cost_s(part.draws)
            if len(part.draws) == 1:
                too_long |= dict.fromkeys(batch.cut_ids, f"out of memory even alone, at {cost_s:.1f} s")
                loaded = [entry for entry in loaded if entry[0] is not part]
            else:
                self._own_layout = replace(
                    self.layout, max_duration_s=cost_s * _CAP_AFTER_FAILURE, world_size=1, accum_grad=1
                )
                warnings.append(
                    f"rank {self._rank} ran out of memory on {cost_s:.0f} s; it redoes its share and keeps to "
                    f"--max-duration {self._own_layout.max_duration_s:.0f}"
                )
                loaded = self._refitted(split, loaded)

    def forward_backward(
        self, part: MicroBatch, batch: Batch, step: Step, loss_scale: float | None, seed: int
    ) -> Tensor:
        return self.evaluate(batch, step, loss_scale, keyed_seed(seed, *part.key), self.hardware.dtype)

    def evaluate(self, batch: Batch, step: Step, loss_scale: float | None, seed: int, dtype: torch.dtype) -> Tensor:
        """One batch's sums in that precision. With a `loss_scale`, its gradient is added to `grads`."""
        self.hardware.seed(seed)
        if step.regularisation:
            step = replace(step, regularisation=replace(step.regularisation, seed=seed))
        if self.model.training != (step.regularisation is not None):  # the switch visits every module
            self.model.train(step.regularisation is not None)
        with torch.set_grad_enabled(loss_scale is not None), autocast(self.hardware.device, dtype):
            sums = self.task.losses(self.model, self.hardware.upload(batch.arrays), step)
        if loss_scale is not None:
            (sums["loss"] * loss_scale).backward()
        return torch.stack([sums[name].detach().float() for name in self.task.sum_names])

    def _attempt(
        self, loaded: Loaded, step: Step, loss_scale: float | None, seed: int, outcome: Outcome
    ) -> tuple[MicroBatch, Batch] | None:
        if loss_scale is not None:
            self.clear_grads()
        for part, get_batch in loaded:
            batch = get_batch()
            outcome.skipped |= batch.skipped
            if not batch.arrays:
                continue
            try:
                sums = self.forward_backward(part, batch, step, loss_scale, seed)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                return part, batch  # returning lets go of the traceback, and of the activations that it holds
            outcome.sums += sums
            outcome.done.append((part, batch, sums))
        return None

    def _fitting(self, part: MicroBatch) -> list[MicroBatch]:
        pieces = self._own_layout.cut(part.draws) if self._own_layout else []
        return [MicroBatch((*part.key, i), draws) for i, draws in enumerate(pieces)] if len(pieces) > 1 else [part]

    def _refitted(self, split: Split, loaded: Loaded) -> Loaded:
        return [
            (piece, get_batch if piece is part else self._loader.request(split, piece.draws))
            for part, get_batch in loaded
            for piece in self._fitting(part)
        ]
