"""Finding where a NaN or an infinity began."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from zipssl.models.encoder import EncoderModel
from zipssl.train.step import GradAccumulator, StepResult
from zipssl.train.task import StepContext


def float_tensors(output: object) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    return [tensor for part in output for tensor in float_tensors(part)] if isinstance(output, tuple | list) else []


@contextmanager
def hooked(model: EncoderModel, hook: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Call `hook(name, tensor)` on each module's outputs. The fast path fires no hooks, so it is turned off."""

    def on_output(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        for tensor in float_tensors(output):
            hook(name, tensor)

    encoder = model.encoder
    was_fast, encoder.fast_path = encoder.fast_path, False
    handles = [module.register_forward_hook(partial(on_output, name)) for name, module in model.named_modules()]
    try:
        yield
    finally:
        encoder.fast_path = was_fast
        for handle in handles:
            handle.remove()


class InfCheckHook:
    """A hook that remembers the first tensor that was not finite."""

    def __init__(self) -> None:
        self.first: str | None = None

    def __call__(self, name: str, tensor: Tensor) -> None:
        self._check(f"the output of {name}", tensor)
        if tensor.requires_grad:
            tensor.register_hook(partial(self._check, f"the gradient that reaches {name}"))

    def _check(self, origin: str, tensor: Tensor | None) -> None:
        if self.first is None and tensor is not None and not torch.isfinite(tensor).all():
            self.first = origin


def locate_non_finite(
    accumulator: GradAccumulator, result: StepResult, step: StepContext, loss_scale: float, seed: int
) -> str | None:
    """Replay this rank's micro-batches with hooks. None if the fault arose on another rank."""
    suspects = [entry for entry in result.done if not torch.isfinite(entry[2]).all()]
    too_large: list[str] = []
    for part, batch, _ in suspects or result.done:
        accumulator.clear_grads()
        hook = InfCheckHook()
        try:
            with hooked(accumulator.model, hook):
                sums = accumulator.forward_backward(part, batch, step, loss_scale, seed)
        except (RuntimeError, MemoryError):  # the plain modules need more memory than the fused ones
            too_large += batch.cut_ids
            continue
        if not torch.isfinite(sums).all():
            is_forward = hook.first is not None and hook.first.startswith("the output")
            return _describe(batch.cut_ids, hook.first if is_forward else "the loss")
        if not torch.isfinite(accumulator.grads).all():
            weights = accumulator.model.named_parameters()
            bad = [name for name, weight in weights if weight.grad is not None and not weight.grad.isfinite().all()]
            return _describe(batch.cut_ids, hook.first or f"the gradient of {bad[-1]}")
    if too_large:
        return _describe(
            too_large, "unknown, as the plain modules cannot hold this micro-batch; --inf-check 1 finds it"
        )
    return (
        _describe(suspects[0][1].cut_ids, "nowhere when tried again, which points to the hardware")
        if suspects
        else None
    )


def _describe(cut_ids: list[str], origin: str | None) -> str:
    return f"first bad: {origin}; cuts: {' '.join(cut_ids)}"
