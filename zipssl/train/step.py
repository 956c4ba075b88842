"""One rank's forward and backward passes for an update or a validation, with the out-of-memory retry."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from zipssl.compiling import describe_error, is_compiler_error
from zipssl.data.dataset import Batch, Split
from zipssl.data.loader import Loader, PendingBatches
from zipssl.data.microbatches import MicroBatch, MicroBatcher
from zipssl.data.sampler import SampledItems
from zipssl.devices import autocast
from zipssl.models.encoder import EncoderModel
from zipssl.rng import keyed_seed
from zipssl.train.hardware import Hardware, is_out_of_memory
from zipssl.train.task import LoopTask, StepContext

_CAP_AFTER_FAILURE = 0.7  # of the cost that did not fit


@dataclass
class StepResult:
    sums: Tensor  # in the order of the task's `sum_names`
    done: list[tuple[MicroBatch, Batch, Tensor]] = field(default_factory=list)  # with each one's sums
    skipped: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class GradAccumulator:
    def __init__(
        self,
        task: LoopTask,
        model: EncoderModel,
        grads: Tensor,
        hardware: Hardware,
        loader: Loader,
        batcher: MicroBatcher,
        rank: int,
    ) -> None:
        self.task, self.model, self.hardware, self.batcher = task, model, hardware, batcher
        self.grads, self.loader, self._rank = grads, loader, rank
        self.lowered_cap_s: float | None = None  # set once this rank has run out of memory

    def micro_batches(self, sampled: SampledItems) -> list[MicroBatch]:
        """Those of this rank."""
        return [piece for part in self.batcher.for_rank(sampled, self._rank) for piece in self._split_to_cap(part)]

    @property
    def is_compiled(self) -> bool:
        return self.model.encoder.path_name == "compiled"

    def clear_grads(self) -> None:
        """Call this before the first backward pass on the present weights."""
        self.grads.zero_()
        self.model.encoder.weights_changed()

    def run(
        self, split: Split, pending: PendingBatches, step: StepContext, loss_scale: float | None, seed: int
    ) -> StepResult:
        """Backpropagate the summed loss times `loss_scale` into `grads`; with None, only score."""
        too_long: dict[tuple[int, int], dict[str, str]] = {}  # by epoch and item
        warnings: list[str] = []
        while True:
            pending = self._resplit(split, pending)
            skipped = {cut: reason for cuts in too_long.values() for cut, reason in cuts.items()}
            result = StepResult(self.grads.new_zeros(len(self.task.sum_names)), skipped=skipped, warnings=warnings)
            left = [
                entry for entry in pending if len(entry[0].sampled) > 1 or entry[0].sampled.pairs()[0] not in too_long
            ]
            try:
                failed = self._attempt(left, step, loss_scale, seed, result)
            except Exception as error:  # A much larger batch than the first can recompile, and that can fail.
                if not (self.is_compiled and is_compiler_error(error)):
                    raise
                self.model.encoder.take_plain_path()
                warnings.append(f"rank {self._rank} takes the slower plain path from now on: {describe_error(error)}")
                continue
            if failed is None:
                return result
            # A backward pass that fails midway has left part of its gradient behind, so all of them are redone.
            torch.cuda.empty_cache()
            part, batch = failed
            cost_s = self.batcher.padded_cost_s(part.sampled)
            if len(part.sampled) == 1:
                reason = f"out of memory even alone, at {cost_s:.1f} s"
                too_long[part.sampled.pairs()[0]] = dict.fromkeys(batch.cut_ids, reason)
            else:
                self.lowered_cap_s = cost_s * _CAP_AFTER_FAILURE
                warnings.append(
                    f"rank {self._rank} ran out of memory on {cost_s:.0f} s; it redoes its micro-batches and keeps to "
                    f"--max-duration {self.lowered_cap_s:.0f}"
                )

    def forward_backward(
        self, part: MicroBatch, batch: Batch, step: StepContext, loss_scale: float | None, seed: int
    ) -> Tensor:
        return self.evaluate(batch, step, loss_scale, keyed_seed(seed, *part.key), self.hardware.dtype)

    def evaluate(
        self, batch: Batch, step: StepContext, loss_scale: float | None, seed: int, dtype: torch.dtype
    ) -> Tensor:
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
                (sums["loss"] if loss_scale == 1 else sums["loss"] * loss_scale).backward()
            self.model.encoder.backward_finished()
        return torch.stack([sums[name].detach().float() for name in self.task.sum_names])

    def _attempt(
        self, pending: PendingBatches, step: StepContext, loss_scale: float | None, seed: int, result: StepResult
    ) -> tuple[MicroBatch, Batch] | None:
        if loss_scale is not None:
            self.clear_grads()
        for part, get_batch in pending:
            batch = get_batch()
            result.skipped |= batch.skipped
            if not batch.arrays:
                continue
            try:
                sums = self.forward_backward(part, batch, step, loss_scale, seed)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                return part, batch  # returning frees the traceback, and the activations that it holds
            result.sums += sums
            result.done.append((part, batch, sums))
        return None

    def _split_to_cap(self, part: MicroBatch) -> list[MicroBatch]:
        if self.lowered_cap_s is None:
            return [part]
        pieces = replace(self.batcher, max_duration_s=self.lowered_cap_s, world_size=1, accum_grad=1).split(
            part.sampled
        )
        return [MicroBatch((*part.key, i), each, part) for i, each in enumerate(pieces)] if len(pieces) > 1 else [part]

    def _resplit(self, split: Split, pending: PendingBatches) -> PendingBatches:
        """Split the original micro-batches, so that the pieces depend only on the present cap, as on a resume."""
        if self.lowered_cap_s is None:
            return pending
        parents = {(part.parent or part).key: part.parent or part for part, _ in pending}
        requested = {tuple(part.sampled.pairs()): get_batch for part, get_batch in pending}
        return [
            (piece, requested.get(tuple(piece.sampled.pairs())) or self.loader.request(split, piece.sampled))
            for parent in parents.values()
            for piece in self._split_to_cap(parent)
        ]
