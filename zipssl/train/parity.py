"""Comparing a fast path with the plain one, on a real batch and the real device."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zipssl.data.dataset import Batch
from zipssl.devices import without_tf32
from zipssl.models.frontends.base import EncoderOutput
from zipssl.models.regularisers import Regularisation
from zipssl.models.shapes import valid_frames
from zipssl.optim.flat import FlatGroup
from zipssl.optim.scaled_adam import SIZE_PERIOD, ScaledAdam
from zipssl.train.step import GradAccumulator
from zipssl.train.task import StepContext

# Early enough that branches are still dropped, and late enough that most layers run.
_CLOCK = 3000.0
# The fast path may be this many times further from the fp32 result than the plain one is in the same precision.
_ROUNDING_FACTOR = 4.0
# It also gets these shares of the result's size: in fp32, and in 16 bits. A single tensor's gradient gets more,
# since rounding can tip a channel over a Balancer's limit, which changes its gradient by 4%.
_TOTAL_TOLERANCES, _TENSOR_TOLERANCES = (2e-3, 0.03), (0.05, 0.15)
_NEGLIGIBLE_SHARE = 1e-3  # of the root mean square of all gradients
_TRIAL_LR = 0.04
_FEWEST_ELEMENTS = 16  # smaller tensors are judged together, as their rounding errors do not average out


@dataclass(frozen=True)
class Agreement:
    """The fast path's relative errors, against the plain path in fp32."""

    output_error: float
    gradient_error: float
    fault: str | None  # what differs by more than rounding explains


def compare_with_plain(accumulator: GradAccumulator, batch: Batch) -> Agreement:
    """Runs the batch up to three times, with every regulariser firing. `accumulator.grads` is overwritten."""
    dtype = accumulator.hardware.dtype
    fast = _results(accumulator, batch, dtype, is_fast=True)  # with training's TF32 setting, or it would compile again
    with without_tf32():
        exact = _results(accumulator, batch, torch.float32, is_fast=False)
    is_exact = dtype == torch.float32 and accumulator.hardware.device.type == "cpu"
    plain = exact if is_exact else _results(accumulator, batch, dtype, is_fast=False)

    sizes = _norms(exact)
    errors, roundings = (_norms({name: found[name] - exact[name] for name in exact}) for found in (fast, plain))
    totals = ("the encoder's output", "the loss", "the gradient")
    negligible = _NEGLIGIBLE_SHARE * sizes["the gradient"] / math.sqrt(exact["the gradient"].numel())
    fault = None
    for name in exact:
        tolerance = (_TOTAL_TOLERANCES if name in totals else _TENSOR_TOLERANCES)[dtype != torch.float32]
        allowed = _ROUNDING_FACTOR * roundings[name] + tolerance * sizes[name]
        allowed += 0 if name in totals else negligible * math.sqrt(exact[name].numel())
        # Where the plain path is not finite either, the fault is the batch's or the weights', and the guards name it.
        if fault is None and math.isfinite(allowed) and not errors[name] <= allowed:
            size = max(sizes[name], 1e-30)
            fault = (
                f"{name} is off by {errors[name] / size:.2g} of its size, and rounding explains {allowed / size:.2g}"
            )
    output_error, _, gradient_error = (errors[name] / max(sizes[name], 1e-30) for name in totals)
    return Agreement(output_error, gradient_error, fault)


def compare_optimizers(group: FlatGroup) -> str | None:
    """What differs between the compiled ScaledAdam and the plain one, on copies of the group with random gradients."""
    moves = []
    for is_compiled in (True, False):
        generator = torch.Generator(group.values.device).manual_seed(0)
        trial = replace(group, values=group.values.clone(), grads=torch.empty_like(group.grads))
        optimizer = ScaledAdam(trial, is_compiled)
        for _ in range(SIZE_PERIOD):
            trial.grads.normal_(generator=generator)
            optimizer.step(_TRIAL_LR)
        moves.append(trial.values.sub_(group.values))
        del optimizer, trial
    error = float((moves[0] - moves[1]).norm() / moves[1].norm())
    is_wrong = bool(moves[1].isfinite().all()) and not error <= _TOTAL_TOLERANCES[0]
    return f"the optimiser's step is off by {error:.2g} of its size" if is_wrong else None


def _results(accumulator: GradAccumulator, batch: Batch, dtype: torch.dtype, is_fast: bool) -> dict[str, Tensor]:
    """Everything that is compared, by the name that a message gives it. It is kept on the host, to save GPU memory."""
    encoder = accumulator.model.encoder
    results = {}

    def keep_output(_module: object, _inputs: object, encoded: EncoderOutput) -> None:
        valid = valid_frames(encoded.lengths, encoded.frames.shape[1])
        results["the encoder's output"] = encoded.frames.detach().float().masked_fill(~valid, 0.0).cpu()

    was_fast, encoder.fast_path = encoder.fast_path, is_fast
    try:
        with encoder.register_forward_hook(keep_output):
            accumulator.clear_grads()
            sums = accumulator.evaluate(
                batch, StepContext(Regularisation(_CLOCK, 0, every_rule_fires=True)), 1.0, 0, dtype
            )
    finally:
        encoder.fast_path = was_fast
    results["the loss"] = sums[accumulator.task.sum_names.index("loss")].cpu()
    grads = results["the gradient"] = accumulator.grads.to("cpu", copy=True)
    small = []
    for name, weight in accumulator.model.named_parameters():
        assert weight.grad is not None
        grad = grads.narrow(0, int(weight.grad.storage_offset()), weight.numel())
        if len(grad) < _FEWEST_ELEMENTS:
            small.append(grad)
        else:
            results[f"the gradient of {name}"] = grad
    return results | {"the gradient of the smallest tensors": torch.cat(small)}


def _norms(tensors: dict[str, Tensor]) -> dict[str, float]:
    return {name: float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) for name, tensor in tensors.items()}
