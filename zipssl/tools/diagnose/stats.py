"""Statistics of a forward and backward pass in fp32, through the plain modules and with no regulariser."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zipssl.models.encoder import EncoderModel
from zipssl.tools.diagnose.data import ProbeData
from zipssl.train.inf_check import InfCheckHook, hooked


@dataclass(frozen=True)
class TensorStats:
    """All but `non_finite` are of the finite values."""

    count: int = 0
    non_finite: int = 0
    rms: float = math.nan
    abs_max: float = math.nan
    mean: float = math.nan
    abs_mean: float = math.nan
    positive_share: float = math.nan

    @staticmethod
    def of(tensor: Tensor) -> "TensorStats":
        values = tensor.detach().double().flatten()  # the squares of a broken model's values overflow fp32
        if not math.isfinite(values.sum()):
            values = values[values.isfinite()]
        if not (count := len(values)):
            return TensorStats(0, tensor.numel())
        sizes, rms = values.abs(), math.sqrt(values @ values / count)
        means = (float(each.sum()) / count for each in (values, sizes, values > 0))
        return TensorStats(count, tensor.numel() - count, rms, float(sizes.max()), *means)

    @staticmethod
    def merged(parts: Sequence["TensorStats"]) -> "TensorStats":
        non_finite, parts = sum(part.non_finite for part in parts), [part for part in parts if part.count]
        if not (counts := [part.count for part in parts]):
            return TensorStats(0, non_finite)
        rows = [(part.rms**2, part.mean, part.abs_mean, part.positive_share) for part in parts]
        mean_square, *means = np.average(rows, axis=0, weights=counts).tolist()
        return TensorStats(sum(counts), non_finite, math.sqrt(mean_square), max(part.abs_max for part in parts), *means)


class ForwardBackward:
    def __init__(self, model: EncoderModel, data: ProbeData) -> None:
        inf_check, sums = InfCheckHook(), Counter[str]()
        outputs: dict[str, list[TensorStats]] = defaultdict(list)
        centred = []

        def record(name: str, tensor: Tensor) -> None:
            if tensor.ndim > 1:  # a front end also returns its penalty
                inf_check(name, tensor)
                outputs[name].append(TensorStats.of(tensor))
                if name == "encoder":
                    centred.append(TensorStats.of(tensor - tensor.mean(dim=1, keepdim=True)))

        with hooked(model, record):
            for utterance in data.utterances:
                losses = data.losses(model, utterance)
                losses["loss"].backward()
                sums.update({name: float(value.detach()) for name, value in losses.items()})
        num_frames = max(sums["frames"], 1)
        self.sums, self.loss, self.first_non_finite = sums, sums["loss"] / num_frames, inf_check.first
        self.activations = {name: TensorStats.merged(calls) for name, calls in outputs.items()}  # in running order
        grads = ((name, weight.grad) for name, weight in model.named_parameters())
        self.gradients = {name: TensorStats.of(grad / num_frames) for name, grad in grads if grad is not None}
        model.zero_grad()
        # The share of the encoder's output, by RMS, that changes within an utterance.
        output_rms = self.activations["encoder"].rms
        self.variation = TensorStats.merged(centred).rms / output_rms if output_rms else 0.0


@torch.no_grad()
def loss_if_scaled(model: EncoderModel, data: ProbeData, factors: Mapping[str, float]) -> float:
    """The loss per frame with each named tensor multiplied by its factor."""
    tensors = model.state_dict()
    saved = {name: tensors[name].clone() for name in factors}
    for name, factor in factors.items():
        tensors[name].mul_(factor)
    with hooked(model, lambda *_: None):  # takes the plain path, as the first pass did
        losses = [data.losses(model, utterance) for utterance in data.utterances]
    model.load_state_dict(saved, strict=False)
    return sum(float(each["loss"]) for each in losses) / max(sum(float(each["frames"]) for each in losses), 1)
