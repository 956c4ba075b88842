"""Running a model in fp32, through its plain modules and with no regulariser, and recording what flows through it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zipssl.models.encoder import EncoderModel
from zipssl.tools.diagnose.sample import Sample
from zipssl.train.inf_check import InfCheckHook, hooked


@dataclass
class Moments:
    """Of the finite values. Sums are in fp64, since the squares of a broken model overflow fp32."""

    count: int = 0
    non_finite: int = 0
    positive: int = 0
    total: float = 0.0
    abs_total: float = 0.0
    square_total: float = 0.0
    abs_max: float = 0.0

    @staticmethod
    def of(tensors: Iterable[Tensor]) -> "Moments":
        moments = Moments()
        for tensor in tensors:
            moments.add(tensor)
        return moments

    @staticmethod
    def merged(parts: Sequence["Moments"]) -> "Moments":
        sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in vars(parts[0])}
        sums["abs_max"] = max(part.abs_max for part in parts)
        return Moments(**sums)

    def add(self, tensor: Tensor) -> None:
        values = tensor.detach().double().flatten()
        if not math.isfinite(values.sum()):
            values = values[values.isfinite()]
        self.count += len(values)
        self.non_finite += tensor.numel() - len(values)
        if len(values):
            sizes = values.abs()
            self.positive += int((values > 0).sum())
            self.total += float(values.sum())
            self.abs_total += float(sizes.sum())
            self.square_total += float(values @ values)
            self.abs_max = max(self.abs_max, float(sizes.max()))

    @property
    def rms(self) -> float:
        return math.sqrt(self.square_total / self.count) if self.count else math.nan

    @property
    def abs_mean(self) -> float:
        return self.abs_total / self.count if self.count else math.nan

    def figures(self) -> dict[str, float]:
        count = self.count or math.nan
        return {
            "rms": self.rms,
            "mean": self.total / count,
            "abs_mean": self.abs_mean,
            "abs_max": self.abs_max if self.count else math.nan,
            "positive_share": self.positive / count,
            "non_finite": self.non_finite,
        }


@dataclass
class Measurements:
    sums: dict[str, float] = field(default_factory=dict)  # the task's
    activations: dict[str, Moments] = field(default_factory=lambda: defaultdict(Moments))  # in the order of computing
    gradients: dict[str, Tensor] = field(default_factory=dict)  # of the loss per frame
    first_non_finite: str | None = None
    variation: float = math.nan  # the share of the encoder's output, by RMS, that changes within an utterance

    @property
    def loss(self) -> float:
        return self.sums["loss"] / max(self.sums["frames"], 1)


def measure(model: EncoderModel, sample: Sample) -> Measurements:
    result, watch, sums = Measurements(), InfCheckHook(), Counter[str]()
    output, changing = Moments(), Moments()

    def record(name: str, tensor: Tensor) -> None:
        if tensor.ndim > 1:  # a front end also returns its penalty
            watch(name, tensor)
            result.activations[name].add(tensor)
            if name == "encoder":
                output.add(tensor)
                changing.add(tensor - tensor.mean(dim=1, keepdim=True))

    with hooked(model, record):
        for utterance in sample.utterances:
            losses = sample.losses(model, utterance)
            losses["loss"].backward()
            sums.update({name: float(value.detach()) for name, value in losses.items()})
    result.sums, result.first_non_finite = dict(sums), watch.first
    result.variation = changing.rms / output.rms if output.rms else 0.0
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            result.gradients[name], weight.grad = weight.grad.div_(max(sums["frames"], 1)), None
    return result


@torch.no_grad()
def loss_with(model: EncoderModel, sample: Sample, factors: dict[str, float]) -> float:
    """The loss per frame with each named tensor multiplied by its factor."""
    tensors = model.state_dict()
    saved = {name: tensors[name].clone() for name in factors}
    for name, factor in factors.items():
        tensors[name].mul_(factor)
    with hooked(model, lambda *_: None):
        losses = [sample.losses(model, utterance) for utterance in sample.utterances]
    for name, tensor in saved.items():
        tensors[name].copy_(tensor)
    return sum(float(each["loss"]) for each in losses) / max(sum(float(each["frames"]) for each in losses), 1)
