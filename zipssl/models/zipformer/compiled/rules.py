"""The regularisers inside compiled code. One graph serves every draw, and the draws are those of the other paths.

An elementwise rule always runs, fused with its neighbours, with settings that make it a no-op unless it fires.
Rules that need statistics are too costly for that. They are custom operators, which read a tensor on the host to
decide whether to launch any kernel.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from zipssl.models.autograd import AutogradContext, custom_op
from zipssl.models.regularisers import Balancer, FiredRules, FramePairPenalty, Limit, Regularisation, Rule
from zipssl.models.zipformer.compiled import statistics
from zipssl.models.zipformer.draws import NO_DRAWS, LayerDraws, ModuleDraws, layer_rules

# A "place" is the index of a (module, point) that has rules.
_PLACES = [(module, point) for module, points in layer_rules(1).items() for point in points]
_PLACE_OF = {module: {point: n for n, (owner, point) in enumerate(_PLACES) if owner == module} for module in NO_DRAWS}
_RULES = [layer_rules(1)[module][point] for module, point in _PLACES]
_HEADER_SIZE = 3


class FiringTable(NamedTuple):
    """Which of a layer's rules fire."""

    on_host: Tensor  # the clock, the loss scale, the number of heads, and for each place a bit for each of its rules
    on_device: Tensor  # (places, 2): a Limit's range, or else the strength of the elementwise step and a 1

    @classmethod
    def of(cls, draws: LayerDraws, num_heads: int, device: torch.device) -> "FiringTable":
        on_host = [0.0, 1.0, num_heads] + [0] * len(_PLACES)
        on_device = [(-math.inf, math.inf) if isinstance(rules[0], Limit) else (0.0, 1.0) for rules in _RULES]
        for module, each in draws.items():
            for point, fired in each.adjustments.items():
                place = _PLACE_OF[module][point]
                on_host[:2] = fired.now.clock, fired.now.loss_scale
                on_host[_HEADER_SIZE + place] = sum(acts << bit for bit, acts in enumerate(fired.acts))
                on_device[place] = _elementwise_settings(fired)
        return cls(torch.tensor(on_host, dtype=torch.float64), statistics.upload_settings(tuple(on_device), device))


def _elementwise_settings(fired: FiredRules) -> tuple[float, float]:
    rule, now = fired.rules[0], fired.now
    if isinstance(rule, Limit):
        return now.value(rule.minimum), now.value(rule.maximum)
    return (rule.weight * now.loss_scale if isinstance(rule, FramePairPenalty) else 1.0), 1.0


@dataclass(kw_only=True)
class CompiledDraws(ModuleDraws):
    """A module's draws in compiled code, where which rules fire is not known until it runs."""

    name: str
    firing: FiringTable
    weights: Tensor | None  # (B, T, 1): each frame's weight in a mean over the batch

    def attach_rules(self, point: str, x: Tensor) -> Tensor:
        if point not in _PLACE_OF[self.name]:
            return x
        place = _PLACE_OF[self.name][point]
        first, *others = _RULES[place]
        if isinstance(first, Limit):
            return _LimitRule.apply(x, self.firing.on_device[place])
        if isinstance(first, FramePairPenalty):
            return _PenaltyRule.apply(x, self.weights, self.firing.on_device[place, 0], first.limit)
        is_fused = isinstance(first, Balancer) and len(others) == 0  # torch 2.11 cannot trace `not others`
        factor = self.firing.on_device[place, 0 if is_fused else 1]
        return _StatisticalRules.apply(x, self.weights, self.firing.on_host, factor, place, is_fused)


class _LimitRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, limits: Tensor) -> Tensor:
        ctx.save_for_backward(x, limits)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None]:
        x, limits = ctx.saved_tensors
        return Limit.negate_outward(x, grad, limits[0], limits[1]), None


class _PenaltyRule(torch.autograd.Function):
    """Saves one byte for each score (which limit it exceeds), rather than the score."""

    @staticmethod
    def forward(ctx: AutogradContext, scores: Tensor, weights: Tensor, weight: Tensor, limit: float) -> Tensor:
        ctx.save_for_backward((scores > limit).to(torch.int8) - (scores < -limit).to(torch.int8), weights, weight)
        return scores.view_as(scores)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        sides, weights, weight = ctx.saved_tensors
        counts = ((weights > 0) & (weights.mT > 0))[:, None]
        return grad + (sides * counts * weight).to(grad.dtype), None, None, None


class _StatisticalRules(torch.autograd.Function):
    """A lone Balancer is fused, and `factor` says whether it fires. Other rules run in `adjust_`, and `factor` is 1."""

    @staticmethod
    def forward(
        ctx: AutogradContext, x: Tensor, weights: Tensor, firing: Tensor, factor: Tensor, place: int, is_fused: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weights, firing, factor)
        ctx.place, ctx.is_fused = place, is_fused
        return x.view_as(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, firing, factor = ctx.saved_tensors
        if ctx.is_fused:
            line = torch.ops.zipssl.balancer_line(x, weights, firing, ctx.place)
            grad = statistics.balanced_grad(x, grad, line.nan_to_num() * factor)
        else:
            # `adjust_` works in place, so it needs a copy. Inductor would drop a plain copy even though the residual
            # still reads the original, but it cannot drop a product with a number that it does not know.
            grad = torch.empty_like(x).copy_(grad * factor)
            torch.ops.zipssl.adjust_(grad, x, weights, firing, ctx.place)
        return grad, None, None, None, None, None


def _empty_line(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(2, x.shape[2])


@custom_op("(Tensor x, Tensor weights, Tensor firing, int place) -> Tensor", _empty_line)
def balancer_line(x: Tensor, weights: Tensor, firing: Tensor, place: int) -> Tensor:
    """(2, channels): the Balancer's offsets and slopes, left uninitialised if it does not fire."""
    rules, now = _firing_rules(firing, place)
    return statistics.balancer_line(cast(Balancer, rules[0]), x, weights, now) if rules else _empty_line(x)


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
