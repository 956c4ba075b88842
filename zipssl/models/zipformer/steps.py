"""A causal Zipformer, one chunk at a time. It runs the plain layers, whose modules prepend their cached frames."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zipssl.models.chunking import UNLIMITED, Chunking
from zipssl.models.frontends.base import Frontend
from zipssl.models.shapes import valid_frames
from zipssl.models.steps import EncoderSteps, State
from zipssl.models.zipformer.causal import Cache
from zipssl.models.zipformer.chunks import HIDDEN_KEY_SCORE, ChunkInfo, mark_edges
from zipssl.models.zipformer.config import ZipformerConfig
from zipssl.models.zipformer.draws import NO_DRAWS, ModuleDraws
from zipssl.models.zipformer.layer import FrameInfo, LayerCaches, encode_positions
from zipssl.models.zipformer.stack import LayerPath, Stack

_PLAIN = LayerPath()


class ZipformerSteps(EncoderSteps):
    """The state is each layer's `LayerCaches`, the front end's cache, and the count of frames done: icefall's order.

    The caches hold exactly `chunking.left_context` frames. If that is `past_frames`, the steps equal the masked pass.
    """

    def __init__(
        self,
        config: ZipformerConfig,
        frontend: Frontend,
        stacks: Sequence[Stack],
        join_outputs: Callable[[list[Tensor], Tensor], tuple[Tensor, Tensor]],
        chunking: Chunking,
    ) -> None:
        self._config, self._frontend, self._stacks, self._join_outputs = config, frontend, stacks, join_outputs
        self.chunking, self._like, spec = chunking, next(frontend.parameters()), frontend.spec
        self.window = spec.input_length(chunking.size + frontend.lookahead_frames)
        self.shift = spec.input_length(2 * chunking.size) - spec.input_length(chunking.size)
        self._positions = {}
        for stack in self._stacks:
            size, left = (frames // stack.factor for frames in chunking)
            positions = encode_positions(left + size, stack.pos_dim, self._like.device)
            self._positions[stack.factor] = positions[: left + 2 * size - 1].to(self._like.dtype)

    def stack_sizes(self) -> dict[str, Sequence[int]]:
        config, count = self._config, len(self._stacks)
        return {
            "num_encoder_layers": config.num_encoder_layers,
            "encoder_dims": config.encoder_dim,
            "cnn_module_kernels": config.cnn_module_kernel,
            "left_context_len": [self.chunking.left_context // factor for factor in config.downsampling_factor],
            "query_head_dims": [config.query_head_dim] * count,
            "value_head_dims": [config.value_head_dim] * count,
            "num_heads": config.num_heads,
        }

    def initial_state(self, batch_size: int) -> State:
        config, like, shapes = self._config, self._like, []
        for stack in self._stacks:
            left = self.chunking.left_context // stack.factor
            keys, values = ((left, stack.num_heads * size) for size in (config.query_head_dim, config.value_head_dim))
            conv = (stack.kernel_size // 2, stack.dim)
            shapes += [keys, (left, 3 * stack.dim // 4), values, values, conv, conv] * len(stack.layers)
        caches = [like.new_zeros(batch_size, *shape) for shape in (*shapes, self._frontend.cache_shape)]
        return [*caches, like.new_zeros(batch_size, dtype=torch.long)]

    def __call__(self, inputs: Tensor, lengths: Tensor | None, state: State) -> tuple[Tensor, State]:
        *cached, frontend_cache, frames_done = state
        frontend, size = self._frontend, self.chunking.size
        # One constant row stands for all whole windows, so an export folds away everything that follows from lengths.
        input_lengths = torch.full((1,), self.window, device=inputs.device) if lengths is None else lengths
        x, frontend_cache = frontend.step(inputs, input_lengths, frontend_cache)
        frame_lengths = frontend.spec.frames_of_input(input_lengths).clamp(max=size)
        total_lengths = frame_lengths if lengths is None else frames_done + frame_lengths

        caches = [Cache(frames) for frames in cached]
        unused, outputs, frame_infos = iter(caches), [], {}
        for stack in self._stacks:
            src, x = x, stack.convert_channels(x)
            x = stack.downsample(x, frame_lengths)[0] if stack.factor > 1 else x
            if (kind := (stack.factor, stack.kernel_size)) not in frame_infos:
                frame_infos[kind] = self._frame_info(stack, frame_lengths, total_lengths, frames_done)
            for layer in stack.layers:
                x = layer(x, frame_infos[kind], NO_DRAWS, LayerCaches(*(next(unused) for _ in LayerCaches._fields)))
            x = _PLAIN.combine(stack, src, x, ModuleDraws()) if stack.factor > 1 else x
            outputs.append(x)
        frames, _ = self._join_outputs(outputs, frame_lengths)
        return frames, [*(cache.frames for cache in caches), frontend_cache, frames_done + size]

    def _frame_info(self, stack: Stack, lengths: Tensor, total_lengths: Tensor, frames_done: Tensor) -> FrameInfo:
        size, left = (frames // stack.factor for frames in self.chunking)
        lengths, total_lengths = ((each + stack.factor - 1) // stack.factor for each in (lengths, total_lengths))
        positions = self._positions[stack.factor]
        keys = torch.arange(-left, size, device=lengths.device)
        is_hidden = (keys * stack.factor < -frames_done[:, None]) | (keys >= lengths[:, None])
        key_bias = (is_hidden.to(positions.dtype) * HIDDEN_KEY_SCORE)[:, None, None]
        edges = mark_edges(total_lengths, size, size, stack.kernel_size).to(positions.dtype)
        no_mean = positions.new_empty(0)  # only a regulariser takes means
        chunks = ChunkInfo(key_bias, no_mean, edges, UNLIMITED)
        return FrameInfo(valid_frames(lengths, size), key_bias, no_mean, positions, chunks=chunks)
