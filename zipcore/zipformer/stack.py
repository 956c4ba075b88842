"""A stack: layers of one width that run at a fraction of 50 Hz."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipcore.zipformer.config import EncoderConfig
from zipcore.zipformer.draws import (
    BYPASS_LIMIT,
    NO_DRAWS,
    POSITION_DROPOUT,
    Drawer,
    LayerDraws,
    ModuleDraws,
    layer_skip_schedule,
)
from zipcore.zipformer.layer import PADDED_KEY_SCORE, Bypass, Layer, Timeline, encode_positions

LayerRunner = Callable[[Layer, Tensor, Timeline, LayerDraws], Tensor]


def valid_frames(lengths: Tensor, num_frames: int) -> Tensor:
    """Return bool (B, T, 1)."""
    return (torch.arange(num_frames, device=lengths.device) < lengths[:, None])[:, :, None]


class Downsample(nn.Module):
    """A learnt weighted mean of each `factor` frames. T must be a multiple of the factor."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.bias = nn.Parameter(torch.zeros(factor))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        groups = x.unflatten(1, (-1, self.factor))
        frames = torch.arange(x.shape[1], device=x.device).view(-1, self.factor)
        last = lengths[:, None, None] - 1
        # An utterance's last frame stands in for the padding in its group, so it takes over that weight.
        weights = self.bias.softmax(dim=0) * (frames <= last)
        weights = weights + (frames == last) * (1 - weights.sum(dim=2, keepdim=True))
        means = (groups * weights.to(x.dtype)[..., None]).sum(dim=2, dtype=x.dtype)
        return means, (lengths + self.factor - 1) // self.factor


class Stack(nn.Module):
    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        self.dim, self.unmasked_dim = config.encoder_dim[index], config.encoder_unmasked_dim[index]
        self.factor, self.num_heads = config.downsampling_factor[index], config.num_heads[index]
        self.pos_dim = config.pos_dim
        num_layers, num_stacks = config.num_encoder_layers[index], len(config.encoder_dim)
        self.layer_skips = [
            layer_skip_schedule(index, num_stacks, layer, num_layers, self.factor) for layer in range(num_layers)
        ]
        first = Layer(config, index)
        self.hidden_dims = first.hidden_dims
        # As in icefall, a stack's layers start out equal.
        self.layers = nn.ModuleList([first, *(copy.deepcopy(first) for _ in range(num_layers - 1))])
        if self.factor > 1:
            self.downsample = Downsample(self.factor)
            self.out_combiner = Bypass(self.dim)

    def forward(self, x: Tensor, lengths: Tensor, drawer: Drawer | None, run: LayerRunner, num_layers: int) -> Tensor:
        """Map 50 Hz frames of any width to this stack's output, through at most `num_layers` of its layers."""
        if x.shape[2] != self.dim:
            x = functional.pad(x, (0, self.dim - x.shape[2]))
        if self.factor == 1:
            return self._run_layers(x, lengths, drawer, run, num_layers)
        slow, lengths = self.downsample(x, lengths)
        slow = self._run_layers(slow, lengths, drawer, run, num_layers)
        draws = drawer.module({"scale": [BYPASS_LIMIT]}, None) if drawer else ModuleDraws()
        return self.out_combiner(x.unflatten(1, (-1, self.factor)), slow[:, :, None], draws).flatten(1, 2)

    def _run_layers(
        self, x: Tensor, lengths: Tensor, drawer: Drawer | None, run: LayerRunner, num_layers: int
    ) -> Tensor:
        valid = valid_frames(lengths, x.shape[1])
        positions = encode_positions(x.shape[1], self.pos_dim, x.device).to(x.dtype)
        channel_mask = None
        if drawer:
            positions = positions * drawer.dropout_scale(POSITION_DROPOUT, *positions.shape)
            channel_mask = drawer.channel_mask(self.dim, self.unmasked_dim)
        key_bias = PADDED_KEY_SCORE * (~valid).to(x.dtype).transpose(1, 2)[:, None]
        timeline = Timeline(valid.to(x.dtype), key_bias, positions)

        x = x if channel_mask is None else x * channel_mask
        for layer, skip in zip(self.layers, self.layer_skips[:num_layers], strict=False):
            assert isinstance(layer, Layer)
            draws = drawer.layer(valid, self.num_heads, self.hidden_dims, skip) if drawer else NO_DRAWS
            x = run(layer, x, timeline, draws)
            x = x if channel_mask is None else x * channel_mask
        return x
