"""A layer's regularisers and dropout, and their random choices ("draws") for one micro-batch.

Everything is drawn before a layer runs, so that every path, and a layer that is recomputed, sees the same draws.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from zipssl.devices import upload
from zipssl.models.regularisers import (
    Balancer,
    FiredRules,
    FramePairPenalty,
    Limit,
    Regularisation,
    Rule,
    ScheduledFloat,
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

_BYPASS_LIMIT = Limit(ramp(0.9, 0.2, 20000), 1.0)
_LOG_SCALE_LIMIT = Limit(-1.5, 1.5)
_SCORE_PENALTY = FramePairPenalty()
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
    "bypass_mid": {"scale": [_BYPASS_LIMIT]},
    "self_attn2": _ATTEND,
    "conv_module2": _CONV,
    "feed_forward3": {
        "hidden": [_HIDDEN_BALANCER],
        "output": [_BRANCH_WHITEN, Balancer(0.3, 0.7, ramp(0, 0.2, 4000), 4.0, probability=0.05)],
    },
    "norm": {"input": [Balancer(0.45, 0.55, 0.2, 4.0)], "scale": [_LOG_SCALE_LIMIT]},
    "bypass": {"scale": [_BYPASS_LIMIT], "output": [Balancer(0.45, 0.55, 0.1, 4.0), Whiten(ramp(4, 12, 20000))]},
}


# Each group of modules that an utterance skips together, with its rate. None stands for `layer_skip_schedule`.
_SKIPS: dict[tuple[str, ...], ScheduledFloat | None] = {
    ("nonlin_attention", "self_attn1", "self_attn2"): ATTENTION_SKIP,
    ("conv_module1",): CONV_SKIP,
    ("conv_module2",): CONV_SKIP,
    ("feed_forward2",): FEED_FORWARD_SKIP,
    ("feed_forward3",): FEED_FORWARD_SKIP,
    ("bypass",): None,
}
_WHOLE_BATCH_RATES = (POSITION_SKIP, UNIFORM_ATTENTION)
NEUTRAL_SWITCHES = (False, False, *[True] * len(_SKIPS))


def layer_rules(num_heads: int) -> dict[str, dict[str, list[Rule]]]:
    """In the order in which they are drawn."""
    keys: list[Rule] = [_KEY_BALANCER, replace(_KEY_WHITEN, groups=num_heads)]
    return _LAYER_RULES | {"self_attn_weights": {"keys": keys, "scores": [_SCORE_PENALTY]}}


@dataclass
class ModuleDraws:
    """The draws of one module. The default changes nothing."""

    adjustments: dict[str, FiredRules] = field(default_factory=dict)  # Only the points where a rule fires.
    keep: Tensor | None = None  # (B, 1, 1), false for the utterances that skip the module. None if none does.
    hidden_scale: Tensor | None = None  # (B, 1, hidden): dropout shared by an utterance's frames.
    # Compiled code gets these two as bool (B, 1, 1), since it cannot branch on a draw.
    ignore_positions: bool | Tensor = False
    uniform_attention: bool | Tensor = False

    def attach_rules(self, point: str, x: Tensor) -> Tensor:
        """Return `x`, with this point's rules attached to its gradient."""
        return attach(x, self.adjustments.get(point))

    def adjust(self, point: str, x: Tensor, grad: Tensor) -> Tensor:
        """Apply this point's rules to `grad`, in a hand-written backward pass."""
        return self.adjustments[point](x, grad) if point in self.adjustments else grad

    def drop(self, x: Tensor) -> Tensor:
        return x if self.keep is None else x * self.keep


LayerDraws = Mapping[str, ModuleDraws]
NO_DRAWS: LayerDraws = {name: ModuleDraws() for name in ("self_attn_weights", *_LAYER_RULES)}


class DrawnLayer(dict[str, ModuleDraws]):
    """A layer's draws by module. Their masks are views of these two tensors, which compiled code takes whole."""

    switches: Tensor  # bool (8, B, 1, 1): ignore_positions, uniform_attention, and the `keep` of each group of modules
    hidden_scale: Tensor  # (B, 1, the three hidden widths together)


def set_masks(draws: LayerDraws, switches: Sequence, hidden_scales: Sequence[Tensor]) -> None:
    """Distribute a layer's switches and dropout masks to its modules."""
    draws["self_attn_weights"].ignore_positions, draws["nonlin_attention"].uniform_attention, *keeps = switches
    for names, keep in zip(_SKIPS, keeps, strict=True):
        for name in names:
            draws[name].keep = keep
    for number, scale in enumerate(hidden_scales, start=1):
        draws[f"feed_forward{number}"].hidden_scale = scale


def layer_skip_schedule(stack: int, num_stacks: int, layer: int, num_layers: int, downsampling: int) -> ScheduledFloat:
    """The rate of skipping a layer. It falls for one layer after another, from the input up, until clock 4000."""
    stack_share = 4000 / (num_stacks + 1)
    start, end = (stack_share * (stack + 1 + position / num_layers) for position in (layer, layer + 1))
    return ((start, 0.5), (end, 0.035 * math.sqrt(downsampling)))


@cache
def _bands(width: int, unmasked: int, device: torch.device) -> Tensor:
    """For each channel: 0 if it is never dropped, else the number of its band, 1 or 2."""
    channels = torch.arange(width, device=device)
    return (channels >= unmasked).long() + (channels >= unmasked + (width - unmasked) // 2)


class RandomDraws:
    """Makes one micro-batch's draws. Choices are made on the host and masks on the device, so nothing waits."""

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
        mask = torch.empty(self.batch_size, 1, width, dtype=self.dtype, device=self.device)
        return torch.le(_bands(width, unmasked, self.device), self.bands_kept, out=mask)

    def dropout_scale(self, rate: ScheduledFloat, *shape: int) -> Tensor:
        rate = self.now.value(rate)
        scale = torch.empty(shape, dtype=self.dtype, device=self.device)
        return torch.div(self._uniform(*shape).ge_(rate), 1 - rate, out=scale)

    def position_dropout(self, shape: torch.Size) -> Tensor:
        return self.dropout_scale(POSITION_DROPOUT, *shape)

    def out_combiner(self) -> ModuleDraws:
        return self._module({"scale": [_BYPASS_LIMIT]}, None)

    def _module(self, rules: Mapping[str, list[Rule]], valid: Tensor | None) -> ModuleDraws:
        fired = {point: fire(point_rules, self.now, self.stream, valid) for point, point_rules in rules.items()}
        return ModuleDraws({point: adjustment for point, adjustment in fired.items() if adjustment is not None})

    def layers(
        self, valid: Tensor, num_heads: int, hidden_dims: list[int], layer_skips: Sequence[ScheduledFloat]
    ) -> list[DrawnLayer]:
        """The draws of a stack's layers, in one upload. `hidden_dims` are those of the feed-forward modules."""
        layers, switches, rules = [], [], layer_rules(num_heads)
        for layer_skip in layer_skips:
            layers.append(DrawnLayer({name: self._module(points, valid) for name, points in rules.items()}))
            flags = [[self.stream.random() < self.now.value(rate)] * self.batch_size for rate in _WHOLE_BATCH_RATES]
            switches.append(flags + [self._kept(layer_skip if rate is None else rate) for rate in _SKIPS.values()])
        uploaded = upload(torch.tensor(switches), self.device)[..., None, None]
        scales = self.dropout_scale(HIDDEN_DROPOUT, len(layers), self.batch_size, 1, sum(hidden_dims))
        for draws, rows, on_device, scale in zip(layers, switches, uploaded, scales, strict=True):
            draws.switches, draws.hidden_scale = on_device, scale
            keeps = [None if all(row) else keep for row, keep in zip(rows[2:], draws.switches[2:], strict=True)]
            set_masks(draws, [rows[0][0], rows[1][0], *keeps], draws.hidden_scale.split(hidden_dims, dim=2))
        return layers

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def _kept(self, skip_rate: ScheduledFloat) -> list[bool]:
        rate = self.now.value(skip_rate)
        return [self.stream.random() >= rate for _ in range(self.batch_size)]
