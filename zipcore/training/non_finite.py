"""Finding where a NaN or an infinity began."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zipcore.training.share import Outcome, ShareRunner
from zipcore.training.task import Step


def float_tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    return [tensor for part in output for tensor in float_tensors(part)] if isinstance(output, tuple | list) else []


@contextmanager
def hooked(model: nn.Module, hook: Any) -> Iterator[None]:
    """Call `hook(name, tensor)` on each module's outputs. Fused kernels pass the modules by, so they are off."""

    def on_output(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        for tensor in float_tensors(output):
            hook(name, tensor)

    encoder: Any = model.encoder
    was_fast, encoder.fast_path = encoder.fast_path, False
    handles = [module.register_forward_hook(partial(on_output, name)) for name, module in model.named_modules()]
    try:
        yield
    finally:
        encoder.fast_path = was_fast
        for handle in handles:
            handle.remove()


class Watch:
    """A hook that remembers the first place that was not finite."""

    def __init__(self) -> None:
        self.first: str | None = None

    def __call__(self, name: str, tensor: Tensor) -> None:
        self._check(f"the output of {name}", tensor)
        if tensor.requires_grad:
            tensor.register_hook(partial(self._check, f"the gradient that reaches {name}"))

    def _check(self, place: str, tensor: Tensor | None) -> None:
        if self.first is None and tensor is not None and not torch.isfinite(tensor).all():
            self.first = place


def find_culprit(runner: ShareRunner, outcome: Outcome, step: Step, loss_scale: float, seed: int) -> str | None:
    """Replay this rank's micro-batches under watch. None if it had no part in the fault."""
    suspects = [entry for entry in outcome.done if not torch.isfinite(entry[2]).all()]
    too_large: list[str] = []
    for part, batch, _ in suspects or outcome.done:
        runner.clear_grads()
        watch = Watch()
        try:
            with hooked(runner.model, watch):
                sums = runner.forward_backward(part, batch, step, loss_scale, seed)
        except (RuntimeError, MemoryError):  # the plain modules need more memory than the fused ones
            too_large += batch.cut_ids
            continue
        if not torch.isfinite(sums).all():
            is_forward = watch.first is not None and watch.first.startswith("the output")
            return _blame(batch.cut_ids, watch.first if is_forward else "the loss")
        if not torch.isfinite(runner.grads).all():
            weights = runner.model.named_parameters()
            bad = [name for name, weight in weights if weight.grad is not None and not weight.grad.isfinite().all()]
            return _blame(batch.cut_ids, watch.first or f"the gradient of {bad[-1]}")
    if too_large:
        return _blame(too_large, "unknown, as the plain modules cannot hold this micro-batch; --inf-check 1 finds it")
    return (
        _blame(suspects[0][1].cut_ids, "nowhere when tried again, which points to the hardware") if suspects else None
    )


def _blame(cut_ids: list[str], place: str | None) -> str:
    return f"first bad: {place}; cuts: {' '.join(cut_ids)}"
