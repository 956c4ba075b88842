"""Rules that leave a tensor alone going forward and change the gradient coming back.

Each fires on a random share of the micro-batches and costs nothing on the others. Statistics cover valid frames only.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any, Protocol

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
    """All that the regularisers know about a micro-batch. They keep no state of their own."""

    clock: float  # icefall's adjusted batch count: audio seen, in units of 600 s.
    seed: int
    loss_scale: float = 1.0
    every_rule_fires: bool = False  # For trials: all the code runs, and takes the most memory that it can.

    def value(self, schedule: ScheduledFloat) -> float:
        if not isinstance(schedule, tuple):
            return schedule
        for (start, first), (end, last) in pairwise(schedule):
            if self.clock < end:
                return first + (last - first) * max(self.clock - start, 0) / (end - start)
        return schedule[-1][1]

    def stream(self, name: str) -> random.Random:
        """Draws for one named user, unaffected by how many the others take."""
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
        offset, slope = self.line(*_moments(x, valid), self.limits(now), x.dtype)
        direction = torch.addcmul(offset, x, slope)
        return torch.addcmul(grad, grad.abs(), direction, out=direction)

    def limits(self, now: Regularisation) -> tuple[float, ...]:
        skews = (_skew_of_share(now.value(share)) for share in (self.min_positive, self.max_positive))
        return *skews, *(math.sqrt(math.pi / 2) * now.value(limit) for limit in (self.min_abs, self.max_abs))

    @staticmethod
    def line(mean: Tensor, power: Tensor, limits: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each channel's offset and slope: its gradient is moved by `offset + slope * x` times its own size."""
        min_skew, max_skew, min_rms, max_rms = limits  # floats, or tensors in compiled code
        # A spread under 1% of the mean is mostly rounding, which must not be blown up to full size.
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
        if x.is_cpu and not over_limit:  # On a GPU, looking would stall the queue.
            return grad
        products.diagonal(dim1=1, dim2=2).sub_(metric)
        products = products.to(frames.dtype)
        direction = products.bmm(frames) if _is_wide(frames) else frames.bmm(products)
        direction = direction.transpose(0, 1).flatten(1)[: grad.numel() // grad.shape[-1]].view(grad.shape)
        step = self.strength * over_limit * _norm(grad) / _norm(direction).clamp(min=TINY)
        return direction.mul_(step).add_(grad).to(grad.dtype)

    def _measure(self, x: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centred (groups, frames, channels), the smaller of X'X and XX' in units of the mean variance,
        and the metric, the same for both: 1 for white features, and the group's width when all its channels agree."""
        centred = _centre(widen_fp16(x), valid).reshape(1, -1, x.shape[-1])
        frames = PaddedRows.of(centred).matrix(centred).unflatten(1, (self.groups, -1)).transpose(0, 1)
        products = _widen(frames.bmm(frames.mT) if _is_wide(frames) else frames.mT.bmm(frames))
        products /= (products.diagonal(dim1=1, dim2=2).sum() / x.shape[-1]).clamp(min=TINY)
        return frames, products, products.mul(products).sum() / x.shape[-1]


@dataclass(frozen=True)
class Limit:
    """Turns round the gradient of any parameter element that it would push further out of range."""

    minimum: ScheduledFloat
    maximum: ScheduledFloat
    probability: ScheduledFloat = 0.6

    def adjust(self, x: Tensor, grad: Tensor, valid: Tensor | None, now: Regularisation) -> Tensor:
        return self.turn(x, grad, now.value(self.minimum), now.value(self.maximum))

    @staticmethod
    def turn(x: Tensor, grad: Tensor, minimum: Any, maximum: Any) -> Tensor:
        excess = x - torch.where(grad > 0, minimum, maximum)  # over the limit that the gradient leads to
        return torch.where(excess * grad < 0, -grad, grad)


@dataclass(frozen=True)
class ScorePenalty:
    """Pulls back attention scores beyond the limit. It alone is not proportional to the incoming gradient."""

    limit: float = 25.0
    weight: float = 1e-4
    probability: ScheduledFloat = 0.1

    def adjust(self, x: Tensor, grad: Tensor, valid: Tensor | None, now: Regularisation) -> Tensor:
        side = torch.nn.functional.hardshrink(x, self.limit).sign_()
        if valid is not None:
            side *= valid
        return torch.add(grad, side, alpha=self.weight * now.loss_scale)


@dataclass(frozen=True)
class FramePairPenalty:
    """The same for the encoder's scores (B, H, T, T), of which those between two valid frames count."""

    penalty: ScorePenalty

    @property
    def probability(self) -> ScheduledFloat:
        return self.penalty.probability

    def adjust(self, x: Tensor, grad: Tensor, valid: Tensor | None, now: Regularisation) -> Tensor:
        return self.penalty.adjust(x, grad, None if valid is None else (valid & valid.mT)[:, None], now)


@dataclass(frozen=True)
class Fired:
    """The rules of one place, in forward order, and which of them act on this micro-batch."""

    rules: Sequence[Rule]
    acts: Sequence[bool]
    now: Regularisation
    valid: Tensor | None

    def __call__(self, x: Tensor, grad: Tensor) -> Tensor:
        for rule in reversed(list(compress(self.rules, self.acts))):
            grad = rule.adjust(x, grad, self.valid, self.now)
        return grad


def fire(rules: Sequence[Rule], now: Regularisation, stream: random.Random, valid: Tensor | None) -> Fired | None:
    acts = [stream.random() < now.value(rule.probability) or now.every_rule_fires for rule in rules]
    return Fired(rules, acts, now, valid) if any(acts) else None


def attach(x: Tensor, adjustment: Adjustment | None) -> Tensor:
    """Return `x`, with the adjustment waiting for its gradient."""
    return x if adjustment is None or not x.requires_grad else _Adjusted.apply(x, adjustment)


def regularise(x: Tensor, rule: Rule, now: Regularisation | None, site: str, valid: Tensor | None = None) -> Tensor:
    """Apply one rule outside the encoder. `site` names the place, so that each place draws on its own."""
    return x if now is None else attach(x, fire([rule], now, now.stream(site), valid))


class _Adjusted(torch.autograd.Function):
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


def _widen(x: Tensor) -> Tensor:
    return x if x.itemsize > 2 else x.float()


def widen_fp16(x: Tensor) -> Tensor:
    """bf16 has the range for sums of squares, which fp16 lacks."""
    return x.float() if x.dtype == torch.float16 else x


def _norm(x: Tensor) -> Tensor:
    return _widen(torch.linalg.vector_norm(widen_fp16(x)))


def _is_wide(frames: Tensor) -> bool:
    return frames.shape[1] < frames.shape[2]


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
