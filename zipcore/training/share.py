"""One rank's share of an update or a validation, which survives running out of memory."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from zipcore.compiling import describe_error, is_compiler_error
from zipcore.devices import autocast
from zipcore.keys import keyed_seed
from zipcore.training.hardware import Hardware, is_out_of_memory
from zipcore.training.loader import Loaded, Loader
from zipcore.training.microbatches import Layout, MicroBatch
from zipcore.training.planner import Draws
from zipcore.training.task import Batch, Split, Step, Task
from zipcore.zipformer.compiled.weights import WorkingLayers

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
        self.lowered_cap_s: float | None = None  # set once this rank has run out of memory
        self.working: WorkingLayers | None = None  # the compiled path's copy of the layers

    def share(self, draws: Draws) -> list[MicroBatch]:
        return [piece for part in self.layout.share(draws, self._rank) for piece in self._fitting(part)]

    def take_plain_path(self) -> None:
        encoder: Any = self.model.encoder
        encoder.fast_path, encoder.compiled_path, self.working = False, None, None

    def clear_grads(self) -> None:
        """Call this before the first backward pass on the present weights."""
        self.grads.zero_()
        if self.working:
            self.working.cast_weights()

    def run(self, split: Split, loaded: Loaded, step: Step, loss_scale: float | None, seed: int) -> Outcome:
        """Backpropagate the summed loss times `loss_scale` into `grads`; with None, only score."""
        too_long: dict[tuple[int, int], dict[str, str]] = {}  # by epoch and item
        warnings: list[str] = []
        while True:
            loaded = self._refitted(split, loaded)
            skipped = {cut: reason for cuts in too_long.values() for cut, reason in cuts.items()}
            outcome = Outcome(self.grads.new_zeros(len(self.task.sum_names)), skipped=skipped, warnings=warnings)
            left = [entry for entry in loaded if len(entry[0].draws) > 1 or entry[0].draws.pairs()[0] not in too_long]
            try:
                failed = self._attempt(left, step, loss_scale, seed, outcome)
            except Exception as error:  # A far larger batch than the first may need code of its own.
                if not (self.working and is_compiler_error(error)):
                    raise
                self.take_plain_path()
                warnings.append(f"rank {self._rank} takes the slower plain path from now on: {describe_error(error)}")
                continue
            if failed is None:
                return outcome
            # A backward pass that fails midway has left part of its gradient behind, so the whole share is redone.
            torch.cuda.empty_cache()
            part, batch = failed
            cost_s = self.layout.padded_cost_s(part.draws)
            if len(part.draws) == 1:
                reason = f"out of memory even alone, at {cost_s:.1f} s"
                too_long[part.draws.pairs()[0]] = dict.fromkeys(batch.cut_ids, reason)
            else:
                self.lowered_cap_s = cost_s * _CAP_AFTER_FAILURE
                warnings.append(
                    f"rank {self._rank} ran out of memory on {cost_s:.0f} s; it redoes its share and keeps to "
                    f"--max-duration {self.lowered_cap_s:.0f}"
                )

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
            # With the CTC loss on the host, a second thread would let gradients arrive in either order.
            with torch.autograd.set_multithreading_enabled(not torch.are_deterministic_algorithms_enabled()):
                (sums["loss"] * loss_scale).backward()
            if self.working:
                self.working.collect_grads()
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
        if self.lowered_cap_s is None:
            return [part]
        pieces = replace(self.layout, max_duration_s=self.lowered_cap_s, world_size=1, accum_grad=1).cut(part.draws)
        return [MicroBatch((*part.key, i), each, part) for i, each in enumerate(pieces)] if len(pieces) > 1 else [part]

    def _refitted(self, split: Split, loaded: Loaded) -> Loaded:
        """Pieces are always cut from the whole, so they depend on the present cap and not on those before it."""
        if self.lowered_cap_s is None:
            return loaded
        wholes = {(part.whole or part).key: part.whole or part for part, _ in loaded}
        at_hand = {tuple(part.draws.pairs()): get_batch for part, get_batch in loaded}
        return [
            (piece, at_hand.get(tuple(piece.draws.pairs())) or self._loader.request(split, piece.draws))
            for whole in wholes.values()
            for piece in self._fitting(whole)
        ]
