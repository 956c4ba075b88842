"""Where each regulariser sits in a layer, and its random draws for one micro-batch.

Everything is drawn before a layer runs. So the plain and fast layers, and a recomputed one, all see the same draws.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from zipcore.zipformer.regularisers import (
    Adjustment,
    Balancer,
    Limit,
    Regularisation,
    Rule,
    Schedule,
    ScorePenalty,
    Whiten,
    attach,
    fire,
    ramp,
)

ATTENTION_SKIP = CONV_SKIP = ((0, 0.2), (4000, 0.05), (16000, 0.0))
FEED_FORWARD_SKIP = ((0, 0.1), (4000, 0.01), (50000, 0.0))
HIDDEN_DROPOUT = ramp(0.3, 0.1, 20000)
POSITION_SKIP = ramp(0.5, 0.0, 4000)
POSITION_DROPOUT = 0.15
UNIFORM_ATTENTION = ramp(0.25, 0.025, 4000)
CHANNEL_DROP = 0.125

BYPASS_LIMIT = Limit(ramp(0.9, 0.2, 20000), 1.0)
_LOG_SCALE_LIMIT = Limit(-1.5, 1.5)
_SCORE_PENALTY = ScorePenalty()
_KEY_BALANCER = Balancer(0.4, 0.6, 0.0, 100.0, probability=0.025)
_KEY_WHITEN = Whiten(ramp(3, 6, 20000), strength=0.025)
_HIDDEN_BALANCER = Balancer(0.3, 1.0, 0.75, 5.0)
_BRANCH_WHITEN = Whiten(ramp(7.5, 15, 20000))
_ATTEND: dict[str, list[Rule]] = {"output": [Whiten(ramp(7.5, 22.5, 20000))]}
_CONV: dict[str, list[Rule]] = {
    "gate": [Balancer(ramp(0.05, 0.025, 8000), 1.0, 1.5, ramp(5, 10, 8000))],
    "hidden": [Balancer(ramp(0.1, 0.05, 8000), 1.0, ramp(0.2, 0.5, 20000), 10.0), _BRANCH_WHITEN],
}

# Module, then the point inside it, then the rules in forward order.
_LAYER_RULES: dict[str, dict[str, list[Rule]]] = {
    "feed_forward1": {"hidden": [_HIDDEN_BALANCER], "output": [_BRANCH_WHITEN]},
    "nonlin_attention": {
        "gate": [Balancer(ramp(0.25, 0.05, 20000), ramp(0.75, 0.95, 20000), 0.5, 5.0)],
        "values": [Whiten(ramp(5, 10, 20000))],
        "output": [Whiten(ramp(5, 15, 20000)), Balancer(0.3, 0.7, ramp(0.004, 0.02, 4000), 100.0, probability=0.05)],
    },
    "self_attn1": _ATTEND,
    "conv_module1": _CONV,
    "feed_forward2": {
        "hidden": [_HIDDEN_BALANCER],
        "output": [_BRANCH_WHITEN, Balancer(0.3, 0.7, ramp(0, 0.1, 4000), 2.0, probability=0.05)],
    },
    "bypass_mid": {"scale": [BYPASS_LIMIT]},
    "self_attn2": _ATTEND,
    "conv_module2": _CONV,
    "feed_forward3": {
        "hidden": [_HIDDEN_BALANCER],
        "output": [_BRANCH_WHITEN, Balancer(0.3, 0.7, ramp(0, 0.2, 4000), 4.0, probability=0.05)],
    },
    "norm": {"input": [Balancer(0.45, 0.55, 0.2, 4.0)], "scale": [_LOG_SCALE_LIMIT]},
    "bypass": {"scale": [BYPASS_LIMIT], "output": [Balancer(0.45, 0.55, 0.1, 4.0), Whiten(ramp(4, 12, 20000))]},
}


@dataclass
class ModuleDraws:
    """What was drawn for one module. The default changes nothing."""

    adjustments: dict[str, Adjustment] = field(default_factory=dict)  # Only the points where a rule fires.
    keep: Tensor | None = None  # (B, 1, 1), 0 for the utterances that skip the module. None if none does.
    hidden_scale: Tensor | None = None  # (B, 1, hidden): dropout shared by an utterance's frames.
    ignore_positions: bool = False
    uniform_attention: bool = False

    def mark(self, point: str, x: Tensor) -> Tensor:
        """Have autograd adjust the gradient of `x`."""
        return attach(x, self.adjustments.get(point))

    def adjust(self, point: str, x: Tensor, grad: Tensor) -> Tensor:
        """The same, for a backward pass written by hand."""
        return self.adjustments[point](x, grad) if point in self.adjustments else grad

    def drop(self, x: Tensor) -> Tensor:
        return x if self.keep is None else x * self.keep


LayerDraws = Mapping[str, ModuleDraws]
NO_DRAWS: LayerDraws = {name: ModuleDraws() for name in ("self_attn_weights", *_LAYER_RULES)}


def layer_skip_schedule(stack: int, num_stacks: int, layer: int, num_layers: int, downsampling: int) -> Schedule:
    """Layers settle one after another, from the input up, between clock 0 and 4000."""
    stack_share = 4000 / (num_stacks + 1)
    start, end = (stack_share * (stack + 1 + position / num_layers) for position in (layer, layer + 1))
    return ((start, 0.5), (end, 0.035 * math.sqrt(downsampling)))


class Drawer:
    """Makes one micro-batch's draws. Choices are made on the host and masks on the device, so neither waits."""

    def __init__(self, now: Regularisation, batch_size: int, device: torch.device, dtype: torch.dtype) -> None:
        self.now, self.batch_size, self.device, self.dtype = now, batch_size, device, dtype
        self.stream = now.stream("encoder")
        self.generator = torch.Generator(device).manual_seed(self.stream.getrandbits(63))
        # 0, 1 or 2: how many of the two maskable bands of channels an utterance keeps, in every stack.
        first, second = self._uniform(2, batch_size, 1, 1) >= CHANNEL_DROP
        self.bands_kept = first * (1 + second)

    def channel_mask(self, width: int, unmasked: int) -> Tensor | None:
        if unmasked == width:
            return None
        channels = torch.arange(width, device=self.device)
        band = (channels >= unmasked).long() + (channels >= unmasked + (width - unmasked) // 2)
        return (band <= self.bands_kept).to(self.dtype)

    def dropout_scale(self, rate: Schedule, *shape: int) -> Tensor:
        rate = self.now.value(rate)
        return self._uniform(*shape).ge_(rate).div_(1 - rate).to(self.dtype)

    def module(self, rules: Mapping[str, list[Rule]], valid: Tensor | None) -> ModuleDraws:
        fired = {point: fire(point_rules, self.now, self.stream, valid) for point, point_rules in rules.items()}
        return ModuleDraws({point: adjustment for point, adjustment in fired.items() if adjustment is not None})

    def layer(self, valid: Tensor, num_heads: int, hidden_dims: list[int], layer_skip: Schedule) -> LayerDraws:
        """`valid` is bool (B, T, 1), and `hidden_dims` are those of the three feed-forward modules."""
        draws = {name: self.module(rules, valid) for name, rules in _LAYER_RULES.items()}
        attention = self.module({"keys": [_KEY_BALANCER, replace(_KEY_WHITEN, groups=num_heads)]}, valid)
        if self._happens(_SCORE_PENALTY.probability):
            attention.adjustments["scores"] = lambda scores, grad: _SCORE_PENALTY.adjust(
                scores, grad, (valid & valid.mT)[:, None], self.now
            )
        attention.ignore_positions = self._happens(POSITION_SKIP)
        draws["self_attn_weights"] = attention
        draws["nonlin_attention"].uniform_attention = self._happens(UNIFORM_ATTENTION)

        attention_keep = self._keep(ATTENTION_SKIP)
        for name in ("nonlin_attention", "self_attn1", "self_attn2"):
            draws[name].keep = attention_keep
        for name in ("conv_module1", "conv_module2"):
            draws[name].keep = self._keep(CONV_SKIP)
        for name in ("feed_forward2", "feed_forward3"):
            draws[name].keep = self._keep(FEED_FORWARD_SKIP)
        draws["bypass"].keep = self._keep(layer_skip)

        scales = self.dropout_scale(HIDDEN_DROPOUT, self.batch_size, 1, sum(hidden_dims)).split(hidden_dims, dim=2)
        for number, scale in enumerate(scales, start=1):
            draws[f"feed_forward{number}"].hidden_scale = scale
        return draws

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def _happens(self, probability: Schedule) -> bool:
        return self.stream.random() < self.now.value(probability)

    def _keep(self, skip_rate: Schedule) -> Tensor | None:
        rate = self.now.value(skip_rate)
        kept = [self.stream.random() >= rate for _ in range(self.batch_size)]
        if all(kept):
            return None
        on_host = torch.tensor(kept, dtype=self.dtype, pin_memory=self.device.type == "cuda")
        return on_host.to(self.device, non_blocking=True).view(-1, 1, 1)
