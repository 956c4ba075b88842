"""The regions that are compiled: a layer, and the steps into and out of a stack. Each is compiled once for a width.

The batch size and the length vary. Frames come as (B, groups, step, D), which tells the compiler that the length is a
multiple of the step, so that its kernels can load several values at once.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.compiling import compiled, varying
from zipssl.devices import upload
from zipssl.models.shapes import TENSOR_CORE_STEP, round_up
from zipssl.models.working_layers import WorkingLayers
from zipssl.models.zipformer.chunks import ChunkInfo
from zipssl.models.zipformer.compiled.rules import CompiledDraws, FiringTable
from zipssl.models.zipformer.draws import NEUTRAL_SWITCHES, NO_DRAWS, DrawnLayer, LayerDraws, ModuleDraws, set_masks
from zipssl.models.zipformer.layer import FrameInfo, Layer
from zipssl.models.zipformer.stack import LayerPath, Stack

_MODULES = tuple(NO_DRAWS)
_PLAIN = LayerPath()
_positions = lru_cache(maxsize=512)(_PLAIN.positions)  # computing them takes some 20 kernels


class CompiledPath(LayerPath):
    def __init__(self, stacks: Sequence[Stack], values: Tensor, grads: Tensor, dtype: torch.dtype) -> None:
        """`values` and `grads` are the flat buffers of the parameters. Everything runs in `dtype`."""
        self._steps = {layer: _step(stack) for stack in stacks for layer in stack.modules() if isinstance(layer, Layer)}
        self.working = WorkingLayers(self._steps, values, grads, dtype)
        self._weights_for: FrameInfo | None = None

    def downsample(self, stack: Stack, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            return compiled(_downsample)(stack, _grouped(x, stack.factor), varying(lengths, 0))

    def positions(self, num_frames: int, size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        return _positions(num_frames, size, device, dtype)

    def pad(self, stack: Stack, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Pad the frames to two or more whole steps, and the positions to 2T offsets."""
        spare = round_up(max(x.shape[1], _step(stack) + 1), _step(stack)) - x.shape[1]
        return functional.pad(x, (0, 0, 0, spare)) if spare else x, functional.pad(positions, (0, 0, spare, spare + 1))

    def layer(self, layer: Layer, x: Tensor, frame_info: FrameInfo, draws: LayerDraws, mask: Tensor | None) -> Tensor:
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
                _grouped(frame_info.valid, step),
                _grouped(self._batch_weights(frame_info), step),
                _grouped(frame_info.key_bias[:, 0].mT, step),
                _grouped(frame_info.mean_weights, step),
                varying(frame_info.positions.unflatten(0, (-1, 2 * step)), 0),
                varying(switches.data, 1),
                varying(hidden_scale.data, 0),
                varying(_ones(len(x), x.shape[2], x.dtype, x.device) if mask is None else mask, 0),
                FiringTable.of(draws, layer.self_attn_weights.num_heads, x.device),
                None if frame_info.chunks is None else _grouped_chunks(frame_info.chunks, step),
            )

    def combine(self, stack: Stack, x: Tensor, downsampled: Tensor, draws: ModuleDraws) -> Tensor:
        firing = FiringTable.of({"bypass_mid": draws}, 1, x.device)  # the out_combiner has bypass_mid's rule
        with torch.autocast(x.device.type, enabled=False):
            return compiled(_combine)(stack, _grouped(x, stack.factor), _grouped(downsampled, 1), firing)

    def _batch_weights(self, frame_info: FrameInfo) -> Tensor:
        """Each frame's weight in a mean over the batch, computed once for all of a stack's layers."""
        if self._weights_for is not frame_info:
            self._weights_for = frame_info
            self._weights = frame_info.key_bias.flatten().softmax(0, dtype=torch.float32).view(frame_info.valid.shape)
        return self._weights


def _step(stack: Stack) -> int:
    """Triton is fastest on multiples of 16, but that would pad the short, more downsampled stacks too much."""
    return 2 * TENSOR_CORE_STEP if stack.factor <= 2 else TENSOR_CORE_STEP


@lru_cache(maxsize=512)
def _ones(batch_size: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(batch_size, 1, width, dtype=dtype, device=device)


def _grouped(x: Tensor, step: int) -> Tensor:
    """Always a view of a contiguous tensor: any other layout would be compiled separately."""
    return varying(x.contiguous().view(len(x), -1, step, x.shape[2]), 0, 1)


def _grouped_chunks(chunks: ChunkInfo, step: int) -> ChunkInfo:
    batch_size, num_frames, _ = chunks.edges.shape
    shape = (batch_size, num_frames // step, step, num_frames // step, step)
    key_bias, mean_weights = (varying(each.view(shape), 0, 1, 3) for each in (chunks.key_bias, chunks.mean_weights))
    return ChunkInfo(key_bias, mean_weights, _grouped(chunks.edges, step), torch.tensor([chunks.size]))


def _downsample(stack: Stack, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    return _PLAIN.downsample(stack, x.flatten(1, 2), lengths)


def _layer(
    layer: Layer,
    x: Tensor,
    valid: Tensor,
    weights: Tensor,
    key_bias: Tensor,
    mean_weights: Tensor,
    positions: Tensor,
    switches: Tensor,
    hidden_scale: Tensor,
    mask: Tensor,
    firing: FiringTable,
    chunks: ChunkInfo | None,
) -> Tensor:
    torch._check(positions.shape[0] == x.shape[1])
    if chunks is not None:
        chunk_bias, chunk_means = (each.flatten(3).flatten(1, 2) for each in (chunks.key_bias, chunks.mean_weights))
        chunks = ChunkInfo(chunk_bias[:, None], chunk_means, chunks.edges.flatten(1, 2), chunks.size)
    valid, key_bias = valid.flatten(1, 2), key_bias.flatten(1)[:, None, None]
    frame_info = FrameInfo(valid, key_bias, mean_weights.flatten(1, 2), positions.flatten(0, 1), True, chunks)
    draws = {name: CompiledDraws({}, name=name, firing=firing, weights=weights.flatten(1, 2)) for name in _MODULES}
    set_masks(draws, switches.unbind(), hidden_scale.split(layer.hidden_dims, dim=2))
    return _PLAIN.layer(layer, x.flatten(1, 2), frame_info, draws, mask)


def _combine(stack: Stack, x: Tensor, downsampled: Tensor, firing: FiringTable) -> Tensor:
    draws = CompiledDraws({}, name="bypass_mid", firing=firing, weights=None)
    return _PLAIN.combine(stack, x.flatten(1, 2), downsampled[:, :, 0], draws)
