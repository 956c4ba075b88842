"""A stack: layers of one width that run at a fraction of the front end's rate."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from zipssl.models.chunking import Chunking
from zipssl.models.shapes import valid_frames
from zipssl.models.zipformer.chunks import HIDDEN_KEY_SCORE, ChunkInfo
from zipssl.models.zipformer.config import ZipformerConfig
from zipssl.models.zipformer.draws import NO_DRAWS, LayerDraws, ModuleDraws, RandomDraws, layer_skip_schedule
from zipssl.models.zipformer.layer import Bypass, FrameInfo, Layer, encode_positions


class LayerPath:
    """How a stack's parts are run. This is the plain path, and the fast paths override its methods."""

    def downsample(self, stack: "Stack", x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return stack.downsample(stack.convert_channels(x), lengths)

    def positions(self, num_frames: int, size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        return encode_positions(num_frames, size, device).to(dtype)

    def pad(self, stack: "Stack", x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return x, positions

    def layer(self, layer: Layer, x: Tensor, frame_info: FrameInfo, draws: LayerDraws, mask: Tensor | None) -> Tensor:
        x = layer(x, frame_info, draws)
        return x if mask is None else x * mask

    def combine(self, stack: "Stack", x: Tensor, downsampled: Tensor, draws: ModuleDraws) -> Tensor:
        groups = stack.convert_channels(x).unflatten(1, (-1, stack.factor))
        return stack.out_combiner(groups, downsampled[:, :, None], draws).flatten(1, 2)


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
    def __init__(self, config: ZipformerConfig, index: int) -> None:
        super().__init__()
        self.dim, self.unmasked_dim = config.encoder_dim[index], config.encoder_unmasked_dim[index]
        self.factor, self.num_heads = config.downsampling_factor[index], config.num_heads[index]
        self.pos_dim, self.kernel_size = config.pos_dim, config.cnn_module_kernel[index]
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

    def convert_channels(self, x: Tensor) -> Tensor:
        """Pad with zeros, or truncate, to this stack's width."""
        return x if x.shape[2] == self.dim else functional.pad(x, (0, self.dim - x.shape[2]))

    def forward(
        self,
        src: Tensor,
        lengths: Tensor,
        rng: RandomDraws | None,
        path: LayerPath,
        num_layers: int,
        recompute: bool,
        chunking: Chunking | None = None,
    ) -> Tensor:
        """Map full-rate frames of any width to this stack's output, through at most `num_layers` of its layers."""
        x, lengths = path.downsample(self, src, lengths) if self.factor > 1 else (self.convert_channels(src), lengths)
        num_frames = x.shape[1]
        positions = path.positions(num_frames, self.pos_dim, x.device, x.dtype)
        channel_mask = None
        if rng:
            positions = positions * rng.position_dropout(positions.shape)
            channel_mask = rng.channel_mask(self.dim, self.unmasked_dim)
        x, positions = path.pad(self, x, positions)
        valid = valid_frames(lengths, x.shape[1])
        key_bias = x.new_full(valid.shape, HIDDEN_KEY_SCORE).masked_fill_(valid, 0.0).transpose(1, 2)[:, None]
        chunks = ChunkInfo.of(chunking, self.factor, self.kernel_size, key_bias, lengths) if chunking else None
        frame_info = FrameInfo(
            valid, key_bias, key_bias[:, 0].softmax(dim=2, dtype=x.dtype).mT, positions, chunks=chunks
        )

        run: Callable[..., Tensor] = path.layer
        if recompute:
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        x = x if channel_mask is None else x * channel_mask
        skips = self.layer_skips[:num_layers]
        drawn = rng.layers(valid, self.num_heads, self.hidden_dims, skips) if rng else [NO_DRAWS] * len(skips)
        for layer, draws in zip(self.layers, drawn, strict=False):
            x = run(layer, x, frame_info, draws, channel_mask)
        x = x[:, :num_frames]
        return path.combine(self, src, x, rng.out_combiner() if rng else ModuleDraws()) if self.factor > 1 else x
