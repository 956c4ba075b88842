"""The Zipformer2 encoder."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.errors import UserError
from zipssl.models.chunking import UNLIMITED, Chunking
from zipssl.models.encoder import Encoder, PathName
from zipssl.models.regularisers import Regularisation
from zipssl.models.shapes import round_up_frames
from zipssl.models.zipformer.causal import causal_state
from zipssl.models.zipformer.compiled.path import CompiledPath
from zipssl.models.zipformer.config import PRESETS, ZipformerConfig
from zipssl.models.zipformer.draws import RandomDraws
from zipssl.models.zipformer.fast.layer import HandWrittenPath
from zipssl.models.zipformer.init import apply_quick_init
from zipssl.models.zipformer.stack import Downsample, LayerPath, Stack
from zipssl.models.zipformer.steps import ZipformerSteps


class Zipformer(Encoder):
    """Equal to icefall's encoder on unpadded input. With `layer`, it stops as if that layer ended its stack.

    Its fast path is the compiled one after `compile_layers`, and otherwise, on a CPU, the hand-written one.
    """

    config: ZipformerConfig
    presets = PRESETS
    offset_names = ("bias", "log_scale", "chunkwise_conv_scale")

    def __init__(self, config: ZipformerConfig) -> None:
        super().__init__(config)
        self.compiled_path: CompiledPath | None = None
        self.stacks = nn.ModuleList(Stack(config, index) for index in range(len(config.encoder_dim)))
        if config.output_downsampling_factor > 1:
            self.downsample_output = Downsample(config.output_downsampling_factor)
        # On the meta device this arithmetic would import torch._dynamo, which takes seconds.
        if config.first_weights == "quick" and not self.mask_emb.is_meta:
            apply_quick_init(self)
        if config.causal:
            self.chunking = Chunking.widest(config.chunk_size, config.left_context_frames)

    def choose_chunking(self, size: int | None = None, left_context: int | None = None) -> Chunking:
        if not self.config.causal:
            return super().choose_chunking(size, left_context)
        sizes = self.config.chunk_size if size is None else (size,)
        left_contexts = self.config.left_context_frames if left_context is None else (left_context,)
        replace(self.config, chunk_size=sizes, left_context_frames=left_contexts)  # raises if they do not fit
        return Chunking.first(sizes, left_contexts)

    def in_steps(self, chunking: Chunking) -> ZipformerSteps:
        if UNLIMITED in chunking:
            raise UserError(
                f"A stream cannot be decoded on {chunking.describe(self.frontend.spec.rate_hz)}: its state would grow.",
                "Give a --chunk-size and --left-context-frames other than -1, such as 32 and 128.",
            )
        stacks, whole_chunks = cast(list[Stack], self.stacks), Chunking(chunking.size, chunking.past_frames)
        return ZipformerSteps(self.config, self.frontend, stacks, self.join_outputs, whole_chunks)

    def converted_state(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return causal_state(state) if self.config.causal else state

    @property
    def path_name(self) -> PathName:
        if self.fast_path and self.compiled_path:
            return "compiled"
        return "hand-written" if self.fast_path and self.mask_emb.is_cpu else "plain"

    def compile_layers(self, values: Tensor, grads: Tensor, dtype: torch.dtype) -> None:
        self.compiled_path = CompiledPath(cast(list[Stack], self.stacks), values, grads, dtype)

    def take_plain_path(self) -> None:
        self.fast_path, self.compiled_path = False, None

    def weights_changed(self) -> None:
        if self.compiled_path:
            self.compiled_path.working.cast_weights()

    def backward_finished(self) -> None:
        if self.compiled_path:
            self.compiled_path.working.collect_grads()

    def encode(
        self,
        x: Tensor,
        lengths: Tensor,
        apply_masks: Callable[[Tensor], Tensor],
        regularisation: Regularisation | None,
        layer: int | None,
    ) -> tuple[Tensor, Tensor]:
        rng = None if regularisation is None else RandomDraws(regularisation, x.shape[0], x.device, x.dtype)
        if rng and self.config.dropout_input > 0:
            x = x * rng.dropout_scale(self.config.dropout_input, *x.shape)
        x = apply_masks(x)
        return (x, lengths) if layer == 0 else self.run_stacks(x, lengths, rng, layer)

    def _draw_chunking(self, now: Regularisation) -> Chunking:
        lists = self.config.chunk_size, self.config.left_context_frames
        # The start-up checks must meet the code for chunks.
        return Chunking.first(*lists) if now.every_rule_fires else Chunking.draw(*lists, now.stream("chunks"))

    def run_stacks(
        self, x: Tensor, lengths: Tensor, rng: RandomDraws | None = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """From the front end's frames and lengths to the encoder's."""
        num_frames = x.shape[1]
        x = functional.pad(x, (0, 0, 0, self._padded_length(num_frames) - num_frames))
        layers_left = layer or self.config.num_layers
        path, recompute = self._choose_path(x), self.activation_checkpointing and torch.is_grad_enabled()
        chunking = self._draw_chunking(rng.now) if rng and self.config.causal else self.chunking
        outputs = []
        for stack, num_layers in zip(self.stacks, self.config.num_encoder_layers, strict=True):
            x = stack(x, lengths, rng, path, layers_left, recompute, chunking)
            outputs.append(x)
            layers_left -= num_layers
            if layer and layers_left <= 0:
                return x[:, :num_frames], lengths
        x, lengths = self.join_outputs(outputs, lengths)
        factor = self.config.output_downsampling_factor
        return x[:, : (num_frames + factor - 1) // factor], lengths

    def join_outputs(self, outputs: list[Tensor], lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Take each channel from the last stack that has it, and downsample to the output's rate."""
        pieces, width = [], 0
        for output in reversed(outputs):
            if output.shape[2] > width:
                pieces.append(output[:, :, width:])
                width = output.shape[2]
        x = torch.cat(pieces, dim=2) if len(pieces) > 1 else outputs[-1]
        return self.downsample_output(x, lengths) if self.config.output_downsampling_factor > 1 else (x, lengths)

    def _padded_length(self, num_frames: int) -> int:
        """A length that every stack can divide exactly."""
        step = math.lcm(self.config.output_downsampling_factor, *self.config.downsampling_factor)
        if torch.compiler.is_exporting():  # No branch on the length, and no stack with a single frame.
            return (num_frames // step + 2) * step
        return round_up_frames(num_frames, step)

    def _choose_path(self, x: Tensor) -> LayerPath:
        if not self._is_fast():
            return LayerPath()
        if self.compiled_path:
            # Validation, a frozen encoder and a single utterance or frame are rare, and would each recompile.
            is_usual = torch.is_grad_enabled() and len(x) > 1 and x.shape[1] > max(self.config.downsampling_factor)
            return self.compiled_path if is_usual else LayerPath()
        return HandWrittenPath() if x.is_cpu else LayerPath()
