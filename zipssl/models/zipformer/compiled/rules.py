"""The regularisers inside compiled code. One graph serves every draw, and the draws are those of the other paths.

A rule that is elementwise always runs, fused with its neighbours, on numbers that make it do nothing unless it fires.
Statistics cost too much for that. They are operators that the compiler cannot see into, which read from a tensor on
the host whether to launch anything.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zipssl.devices import upload
from zipssl.models.autograd import AutogradContext, custom_op
from zipssl.models.regularisers import Balancer, Fired, FramePairPenalty, Limit, Regularisation, Rule
from zipssl.models.zipformer.compiled import statistics
from zipssl.models.zipformer.draws import NO_DRAWS, LayerDraws, ModuleDraws, layer_rules

# Each module and point that has rules is a place, known by its number.
_PLACES = [(module, point) for module, points in layer_rules(1).items() for point in points]
_NUMBERS = {module: {point: n for n, (owner, point) in enumerate(_PLACES) if owner == module} for module in NO_DRAWS}
_RULES = [layer_rules(1)[module][point] for module, point in _PLACES]
_HEADER_SIZE = 3


class Firing(NamedTuple):
    """Which of a layer's rules fire."""

    on_host: Tensor  # the clock, the loss scale, the number of heads, and for each place a bit for each of its rules
    on_device: Tensor  # (places, 2): a Limit's range, or else the strength of the elementwise step and a 1

    @classmethod
    def of(cls, draws: LayerDraws, num_heads: int, device: torch.device) -> "Firing":
        on_host = [0.0, 1.0, num_heads] + [0] * len(_PLACES)
        on_device = [(-math.inf, math.inf) if isinstance(rules[0], Limit) else (0.0, 1.0) for rules in _RULES]
        for module, each in draws.items():
            for point, fired in each.adjustments.items():
                place = _NUMBERS[module][point]
                on_host[:2] = fired.now.clock, fired.now.loss_scale
                on_host[_HEADER_SIZE + place] = sum(acts << bit for bit, acts in enumerate(fired.acts))
                on_device[place] = _elementwise_numbers(fired)
        return cls(torch.tensor(on_host, dtype=torch.float64), upload(torch.tensor(on_device), device))


def _elementwise_numbers(fired: Fired) -> tuple[float, float]:
    rule, now = fired.rules[0], fired.now
    if isinstance(rule, Limit):
        return now.value(rule.minimum), now.value(rule.maximum)
    return (rule.penalty.weight * now.loss_scale if isinstance(rule, FramePairPenalty) else 1.0), 1.0


@dataclass
class DeferredDraws(ModuleDraws):
    """A module's draws in compiled code, where which rules fire is not known until it runs."""

    places: Mapping[str, int] | None = None
    firing: Firing | None = None
    weights: Tensor | None = None  # (B, T, 1): each frame's share of a mean over the batch

    @classmethod
    def of(cls, module: str, firing: Firing, weights: Tensor | None) -> "DeferredDraws":
        return cls({}, places=_NUMBERS[module], firing=firing, weights=weights)

    def mark(self, point: str, x: Tensor) -> Tensor:
        assert self.places is not None and self.firing is not None
        if point not in self.places:
            return x
        place = self.places[point]
        first, *others = _RULES[place]
        if isinstance(first, Limit):
            return _Limited.apply(x, self.firing.on_device[place])
        if isinstance(first, FramePairPenalty):
            return _Penalised.apply(x, self.weights, self.firing.on_device[place, 0], first.penalty.limit)
        if isinstance(first, Balancer) and not others:
            return _Balanced.apply(x, self.weights, self.firing.on_host, self.firing.on_device[place, 0], place)
        return _Adjusted.apply(x, self.weights, self.firing.on_host, self.firing.on_device[place, 1], place)


class _Limited(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, limits: Tensor) -> Tensor:
        ctx.save_for_backward(x, limits)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None]:
        x, limits = ctx.saved_tensors
        return Limit.turn(x, grad, limits[0], limits[1]), None


class _Penalised(torch.autograd.Function):
    """Keeps a byte for each score, and not the score."""

    @staticmethod
    def forward(ctx: AutogradContext, scores: Tensor, weights: Tensor, weight: Tensor, limit: float) -> Tensor:
        ctx.save_for_backward((scores > limit).to(torch.int8) - (scores < -limit).to(torch.int8), weights, weight)
        return scores.view_as(scores)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        sides, weights, weight = ctx.saved_tensors
        counts = ((weights > 0) & (weights.mT > 0))[:, None]
        return grad + (sides * counts * weight).to(grad.dtype), None, None, None


class _Balanced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weights: Tensor, firing: Tensor, fires: Tensor, place: int) -> Tensor:
        ctx.save_for_backward(x, weights, firing, fires)
        ctx.place = place
        return x.view_as(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, firing, fires = ctx.saved_tensors
        line = torch.ops.zipssl.balancer_line(x, weights, firing, ctx.place)
        return statistics.pushed(x, grad, line.nan_to_num() * fires), None, None, None, None


class _Adjusted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weights: Tensor, firing: Tensor, one: Tensor, place: int) -> Tensor:
        ctx.save_for_backward(x, weights, firing, one)
        ctx.place = place
        return x.view_as(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, firing, one = ctx.saved_tensors
        # The operator needs a gradient that nothing else reads. Inductor drops a plain copy even where the residual
        # still reads the original, but it cannot drop a product with a number that it does not know.
        grad = torch.empty_like(x).copy_(grad * one)
        torch.ops.zipssl.adjust_(grad, x, weights, firing, ctx.place)
        return grad, None, None, None, None


def _unset_line(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(2, x.shape[2])


@custom_op("(Tensor x, Tensor weights, Tensor firing, int place) -> Tensor", _unset_line)
def balancer_line(x: Tensor, weights: Tensor, firing: Tensor, place: int) -> Tensor:
    """Left unset if the rule does not fire."""
    rules, now = _firing_rules(firing, place)
    for rule in rules:
        assert isinstance(rule, Balancer)
        return statistics.balancer_line(rule, x, weights, now)
    return _unset_line(x)


@custom_op("(Tensor(a!) grad, Tensor x, Tensor weights, Tensor firing, int place) -> ()", lambda *_: None)
def adjust_(grad: Tensor, x: Tensor, weights: Tensor, firing: Tensor, place: int) -> None:
    rules, now = _firing_rules(firing, place)
    for rule in reversed(rules):
        statistics.adjust_in_place(rule, x, grad, weights, now)


def _firing_rules(firing: Tensor, place: int) -> tuple[list[Rule], Regularisation]:
    clock, loss_scale, num_heads, *bits = firing.tolist()
    module, point = _PLACES[place]
    rules = layer_rules(int(num_heads))[module][point] if bits[place] else []
    return [rule for bit, rule in enumerate(rules) if int(bits[place]) >> bit & 1], Regularisation(clock, 0, loss_scale)
