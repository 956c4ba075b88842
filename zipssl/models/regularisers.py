"""Gradient regularisers ("rules"): the identity in the forward pass, and a change to the gradient in the backward pass.

Each fires on a random share of the micro-batches and costs nothing on the others. Statistics cover valid frames only.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Protocol

import torch
from torch import Tensor

from zipssl.models.autograd import AutogradContext
from zipssl.models.shapes import PaddedRows

# A constant, or (clock, value) points joined by straight lines.
ScheduledFloat = float | tuple[tuple[float, float], ...]
# (tensor, its gradient) -> the gradient to pass on.
Adjustment = Callable[[Tensor, Tensor], Tensor]

TINY = 1e-20


@dataclass(frozen=True)
class Regularisation:
    """The schedule clock and seed of one micro-batch, usually passed as `now`. Rules keep no state of their own."""

    clock: float  # icefall's adjusted batch count: audio seen, in units of 600 s.
    seed: int
    loss_scale: float = 1.0
    every_rule_fires: bool = False  # for start-up checks: runs all the code, at peak memory

    def value(self, schedule: ScheduledFloat) -> float:
        if not isinstance(schedule, tuple):
            return schedule
        for (start, first), (end, last) in pairwise(schedule):
            if self.clock < end:
                return first + (last - first) * max(self.clock - start, 0) / (end - start)
        return schedule[-1][1]

    def stream(self, name: str) -> random.Random:
        """An independent random stream for each name."""
        return random.Random(f"{self.seed}/{name}")


def ramp(first: float, last: float, end: float) -> ScheduledFloat:
    return ((0, first), (end, last))


class Rule(Protocol):
    @property
    def probability(self) -> ScheduledFloat: ...

    def adjust(self, x: Tensor, grad: Tensor, valid: Tensor | None, now: Regularisation) -> Tensor:
        """Return the new gradient of `x`, whose channels come last. `valid` is bool: (B, T, 1) for frames."""


@dataclass(frozen=True)
class Balancer:
    """Steers each channel's share of positive values and its mean magnitude into a range."""

    min_positive: ScheduledFloat = 0.05
    max_positive: ScheduledFloat = 0.95
    min_abs: ScheduledFloat = 0.2
    max_abs: ScheduledFloat = 100.0
    probability: ScheduledFloat = ((0, 0.5), (8000, 0.125))

    def adjust(self, x: Tensor, grad: Tensor, valid: Tensor | None, now: Regularisation) -> Tensor:
        offset, slope = self.coefficients(*_moments(x, valid), self.limits(now), x.dtype)
        direction = torch.addcmul(offset, x, slope)
        return torch.addcmul(grad, grad.abs(), direction, out=direction)

    def limits(self, now: Regularisation) -> tuple[float, ...]:
        skews = (_skew_of_share(now.value(share)) for share in (self.min_positive, self.max_positive))
        return *skews, *(math.sqrt(math.pi / 2) * now.value(limit) for limit in (self.min_abs, self.max_abs))

    @staticmethod
    def coefficients(mean: Tensor, power: Tensor, limits: Sequence, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each channel's offset and slope: `abs(grad) * (offset + slope * x)` is added to its gradient."""
        min_skew, max_skew, min_rms, max_rms = limits  # floats, or tensors in compiled code
        # A spread under 1% of the mean is mostly rounding error, which must not be amplified.
        std = torch.addcmul(power, mean, mean, value=-1).clamp_(min=1e-4 * power + TINY).sqrt_()
        rms = torch.hypot(mean, std)
        skew = mean / std
        skew_side = (skew - skew.clamp(min_skew, max_skew)).sign_()
        rms_side = (rms - rms.clamp(min_rms, max_rms)).sign_() * (std / rms).square_()
        # The direction is level + tilt * (x - mean) / std in each channel, so its size follows from those two.
        level, tilt = skew_side.addcmul(rms_side, skew), rms_side.addcmul(skew_side, skew, value=-1)
        step = 0.04 / torch.hypot(level, tilt).clamp_(min=TINY)
        largest = torch.finfo(dtype).max
        slope = (tilt * step / std).clamp_(-largest, largest)
        offset = (level * step).addcmul_(slope, mean, value=-1)
        return offset.to(dtype), slope.to(dtype)


@dataclass(frozen=True)
class Whiten:
    """Decorrelates the channels of each group once their covariance is too far from a multiple of the identity.

    icefall lowers the probability after a check that passes, which only saves time. Here it is fixed, so that
    nothing carries over between micro-batches.
    """

    limit: ScheduledFloat
    strength: float = 0.01
    groups: int = 1
    probability: ScheduledFloat = 0.25

    def adjust(self, x: Tensor, grad: Tensor, valid: Tensor | None, now: Regularisation) -> Tensor:
        frames, products, metric = self._measure(x, valid)
        over_limit = metric >= now.value(self.limit)
        if x.is_cpu and not over_limit:  # on a GPU, reading the value would wait for the device
            return grad
        products.diagonal(dim1=1, dim2=2).sub_(metric)
        products = products.to(frames.dtype)
        direction = products.bmm(frames) if frames.shape[1] < frames.shape[2] else frames.bmm(products)
        direction = direction.transpose(0, 1).flatten(1)[: grad.numel() // grad.shape[-1]].view(grad.shape)
        step = self.strength * over_limit * _norm(grad) / _norm(direction).clamp(min=TINY)
        return direction.mul_(step).add_(grad).to(grad.dtype)

    def _measure(self, x: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """X as (groups, frames, channels), the smaller of X'X and XX', and the metric, which is 1 for white X."""
        centred = _centre(widen_fp16(x), valid).reshape(1, -1, x.shape[-1])
        frames = PaddedRows.of(centred).matrix(centred).unflatten(1, (self.groups, -1)).transpose(0, 1)
        products = _at_least_fp32(frames.bmm(frames.mT) if frames.shape[1] < frames.shape[2] else frames.mT.bmm(frames))
        products /= (products.diagonal(dim1=1, dim2=2).sum() / x.shape[-1]).clamp(min=TINY)
        return frames, products, products.mul(products).sum() / x.shape[-1]


@dataclass(frozen=True)
class Limit:
    """icefall's limit_param_value: negates the gradient wherever it would push a parameter further out of range."""

    minimum: ScheduledFloat
    maximum: ScheduledFloat
    probability: ScheduledFloat = 0.6

    def adjust(self, x: Tensor, grad: Tensor, valid: Tensor | None, now: Regularisation) -> Tensor:
        return self.negate_outward(x, grad, now.value(self.minimum), now.value(self.maximum))

    @staticmethod
    def negate_outward(x: Tensor, grad: Tensor, minimum: float | Tensor, maximum: float | Tensor) -> Tensor:
        excess = x - torch.where(grad > 0, minimum, maximum)  # over the limit that the gradient leads to
        return torch.where(excess * grad < 0, -grad, grad)


@dataclass(frozen=True)
class ScorePenalty:
    """Penalises attention scores beyond the limit. Unlike the other rules, it needs the loss scale."""

    limit: float = 25.0
    weight: float = 1e-4
    probability: ScheduledFloat = 0.1

    def adjust(self, x: Tensor, grad: Tensor, valid: Tensor | None, now: Regularisation) -> Tensor:
        side = torch.nn.functional.hardshrink(x, self.limit).sign_()
        if valid is not None:
            side *= valid
        return torch.add(grad, side, alpha=self.weight * now.loss_scale)


class FramePairPenalty(ScorePenalty):
    """For the encoder's scores (B, H, T, T): only those between two valid frames count."""

    def adjust(self, x: Tensor, grad: Tensor, valid: Tensor | None, now: Regularisation) -> Tensor:
        return super().adjust(x, grad, None if valid is None else (valid & valid.mT)[:, None], now)


@dataclass(frozen=True)
class FiredRules:
    """The rules on one tensor, in forward order, and which of them fire on this micro-batch."""

    rules: Sequence[Rule]
    acts: Sequence[bool]
    now: Regularisation
    valid: Tensor | None

    def __call__(self, x: Tensor, grad: Tensor) -> Tensor:
        for rule in reversed(list(compress(self.rules, self.acts))):
            grad = rule.adjust(x, grad, self.valid, self.now)
        return grad


def fire(rules: Sequence[Rule], now: Regularisation, stream: random.Random, valid: Tensor | None) -> FiredRules | None:
    acts = [stream.random() < now.value(rule.probability) or now.every_rule_fires for rule in rules]
    return FiredRules(rules, acts, now, valid) if any(acts) else None


def attach(x: Tensor, adjustment: Adjustment | None) -> Tensor:
    """Return `x`, and apply the adjustment to its gradient in the backward pass."""
    return x if adjustment is None or not x.requires_grad else _AdjustGrad.apply(x, adjustment)


def regularise(x: Tensor, rule: Rule, now: Regularisation | None, name: str, valid: Tensor | None = None) -> Tensor:
    """Apply one rule outside the encoder. `name` selects the random stream, so each use needs its own."""
    return x if now is None else attach(x, fire([rule], now, now.stream(name), valid))


class _AdjustGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, adjustment: Adjustment) -> Tensor:
        ctx.save_for_backward(x)
        ctx.adjustment = adjustment
        return x.view_as(x)

    @staticmethod
    def backward(ctx: AutogradContext, *grads: Tensor) -> tuple[Tensor, None]:
        with torch.autocast(grads[0].device.type, enabled=False):
            return ctx.adjustment(ctx.saved_tensors[0], grads[0]), None


def _skew_of_share(share: float) -> float:
    """Roughly the mean, in standard deviations, of a Gaussian that is positive this often."""
    return 0.8139535143 * 0.5 * math.log((2 * share + 1e-10) / (2 - 2 * share + 1e-10))


def _at_least_fp32(x: Tensor) -> Tensor:
    return x if x.itemsize > 2 else x.float()


def widen_fp16(x: Tensor) -> Tensor:
    """bf16 has the range for sums of squares, which fp16 lacks."""
    return x.float() if x.dtype == torch.float16 else x


def _norm(x: Tensor) -> Tensor:
    return _at_least_fp32(torch.linalg.vector_norm(widen_fp16(x)))


def _mean_over_frames(x: Tensor, valid: Tensor | None) -> Tensor:
    """`x` must be zero in padding."""
    frames = x.flatten(0, -2)
    return frames.mean(dim=0) if valid is None else frames.sum(dim=0) / valid.sum().clamp_(min=1)


def _moments(x: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each channel's mean and mean square, in fp32 at least."""
    frames = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    if valid is not None:
        frames.mul_(valid)
    return _mean_over_frames(frames, valid), _mean_over_frames(frames.mul_(frames), valid)


def _centre(x: Tensor, valid: Tensor | None) -> Tensor:
    """`x` less each channel's mean, and zero in padding."""
    if valid is None:
        return x - _mean_over_frames(x, None)
    frames = x * valid
    return frames.addcmul_(valid, _mean_over_frames(frames, valid), value=-1)
