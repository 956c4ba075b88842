"""The regions that are compiled: a layer, and the steps into and out of a stack. Each is compiled once for a width.

The batch size and the length vary. Frames come as (B, groups, step, D), which tells the compiler that the length is a
multiple of the step, so that its kernels can load several values at once.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.compiling import compiled, varying
from zipssl.devices import upload
from zipssl.models.shapes import TENSOR_CORE_STEP, round_up
from zipssl.models.zipformer.compiled.rules import DeferredDraws, Firing
from zipssl.models.zipformer.compiled.weights import WorkingLayers
from zipssl.models.zipformer.draws import NEUTRAL_SWITCHES, NO_DRAWS, DrawnLayer, LayerDraws, ModuleDraws, deal_drops
from zipssl.models.zipformer.layer import Layer, Timeline
from zipssl.models.zipformer.stack import LayerPath, Stack

_MODULES = tuple(NO_DRAWS)
_PLAIN = LayerPath()
_positions = lru_cache(maxsize=512)(_PLAIN.positions)  # which takes some 20 kernels


class CompiledPath(LayerPath):
    def __init__(self, stacks: Iterable[Any], values: Tensor, grads: Tensor, dtype: torch.dtype) -> None:
        """`values` and `grads` are the flat buffers of the parameters. Everything runs in `dtype`."""
        self._steps = {layer: _step(stack) for stack in stacks for layer in stack.modules() if isinstance(layer, Layer)}
        self.working = WorkingLayers(self._steps, values, grads, dtype)
        self._weighted: Timeline | None = None

    def downsample(self, stack: Stack, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            return compiled(_downsample)(stack, _grouped(x, stack.factor), varying(lengths, 0))

    def positions(self, num_frames: int, size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        return _positions(num_frames, size, device, dtype)

    def pad(self, stack: Stack, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """To at least two steps of frames, and to 2T offsets."""
        spare = round_up(max(x.shape[1], _step(stack) + 1), _step(stack)) - x.shape[1]
        return functional.pad(x, (0, 0, 0, spare)) if spare else x, functional.pad(positions, (0, 0, spare, spare + 1))

    def layer(self, layer: Layer, x: Tensor, timeline: Timeline, draws: LayerDraws, mask: Tensor | None) -> Tensor:
        step = self._steps[layer]
        if isinstance(draws, DrawnLayer):
            switches, hidden_scale = draws.switches, draws.hidden_scale
        else:
            switches = upload(torch.tensor(NEUTRAL_SWITCHES), x.device)
            switches = switches[:, None, None, None].repeat(1, len(x), 1, 1)
            hidden_scale = x.new_ones(len(x), 1, sum(layer.hidden_dims))
        with torch.autocast(x.device.type, enabled=False):
            return compiled(_layer)(
                self.working.copies[layer],
                _grouped(x, step),
                _grouped(timeline.valid, step),
                _grouped(self._frame_weights(timeline), step),
                _grouped(timeline.key_bias[:, 0].mT, step),
                _grouped(timeline.shares, step),
                varying(timeline.positions.unflatten(0, (-1, 2 * step)), 0),
                varying(switches.data, 1),
                varying(hidden_scale.data, 0),
                varying(x.new_ones(len(x), 1, x.shape[2]) if mask is None else mask, 0),
                Firing.of(draws, layer.self_attn_weights.num_heads, x.device),
            )

    def combine(self, stack: Stack, x: Tensor, slow: Tensor, draws: ModuleDraws) -> Tensor:
        firing = Firing.of({"bypass_mid": draws}, 1, x.device)  # which has the same rule
        with torch.autocast(x.device.type, enabled=False):
            return compiled(_combine)(stack, _grouped(x, stack.factor), _grouped(slow, 1), firing)

    def _frame_weights(self, timeline: Timeline) -> Tensor:
        """Each frame's share of a mean over the batch. A stack's layers have the same."""
        if self._weighted is not timeline:
            self._weighted = timeline
            self._weights = timeline.key_bias.flatten().softmax(0, dtype=torch.float32).view(timeline.valid.shape)
        return self._weights


def _step(stack: Stack) -> int:
    """Triton makes use of multiples of 16. The slower stacks are short, and would be padded too much."""
    return 2 * TENSOR_CORE_STEP if stack.factor <= 2 else TENSOR_CORE_STEP


def _grouped(x: Tensor, step: int) -> Tensor:
    """Always a view of a contiguous tensor: the compiler would treat any other layout apart."""
    return varying(x.contiguous().view(len(x), -1, step, x.shape[2]), 0, 1)


def _downsample(stack: Stack, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    return _PLAIN.downsample(stack, x.flatten(1, 2), lengths)


def _layer(
    layer: Layer,
    x: Tensor,
    valid: Tensor,
    weights: Tensor,
    key_bias: Tensor,
    shares: Tensor,
    positions: Tensor,
    switches: Tensor,
    hidden_scale: Tensor,
    mask: Tensor,
    firing: Firing,
) -> Tensor:
    torch._check(positions.shape[0] == x.shape[1])
    timeline = Timeline(
        valid.flatten(1, 2),
        key_bias.flatten(1)[:, None, None],
        shares.flatten(1, 2),
        positions.flatten(0, 1),
        is_compiled=True,
    )
    draws = {module: DeferredDraws.of(module, firing, weights.flatten(1, 2)) for module in _MODULES}
    deal_drops(draws, switches.unbind(), hidden_scale.split(layer.hidden_dims, dim=2))
    return _PLAIN.layer(layer, x.flatten(1, 2), timeline, draws, mask)


def _combine(stack: Stack, x: Tensor, slow: Tensor, firing: Firing) -> Tensor:
    return _PLAIN.combine(stack, x.flatten(1, 2), slow[:, :, 0], DeferredDraws.of("bypass_mid", firing, None))
