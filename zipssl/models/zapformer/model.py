"""The Zapformer encoder."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from zipssl.devices import upload
from zipssl.models.encoder import Encoder, PathName
from zipssl.models.regularisers import Limit, Regularisation
from zipssl.models.shapes import round_up, round_up_frames, valid_frames
from zipssl.models.working_layers import WorkingLayers
from zipssl.models.zapformer import compiled, penalties
from zipssl.models.zapformer.config import PRESETS, ZapformerConfig
from zipssl.models.zapformer.layer import FrameInfo, Layer, RmsNorm, SequenceNorm
from zipssl.models.zapformer.positions import encode_positions
from zipssl.models.zapformer.stack import LayerRunner, Stack, run_layer

Range = tuple[float, float]


class Zapformer(Encoder):
    """Equal to icefall's encoder on each utterance alone. With `layer`, it gives the residual stream at that point."""

    config: ZapformerConfig
    presets = PRESETS
    offset_names = ("bias", "offset", "eps")

    def __init__(self, config: ZapformerConfig) -> None:
        super().__init__(config)
        self.working: WorkingLayers[Layer] | None = None
        self.stacks = nn.ModuleList(Stack(config, index) for index in range(len(config.encoder_dim)))
        # Rubik bounds a head's weights, so its logits stay faint until this scale has grown.
        self.out_norm = RmsNorm(scale=1.0) if config.first_weights == "quick" else RmsNorm()

    @property
    def path_name(self) -> PathName:
        return "compiled" if self.fast_path and self.working else "plain"

    def compile_layers(self, values: Tensor, grads: Tensor, dtype: torch.dtype) -> None:
        self.working = WorkingLayers([each for each in self.modules() if isinstance(each, Layer)], values, grads, dtype)

    def take_plain_path(self) -> None:
        self.fast_path, self.working = False, None

    def weights_changed(self) -> None:
        if self.working:
            self.working.cast_weights()

    def backward_finished(self) -> None:
        if self.working:
            self.working.collect_grads()

    @torch.no_grad()
    def constrain_grads(self) -> None:
        """Keep each projection orthogonal, and turn back any gradient that leads a scale further out of its range."""
        for stack in cast(list[Stack], self.stacks):
            penalties.steer_to_orthogonal_(cast(Tensor, stack.proj.weight.grad), stack.proj.weight * stack.proj_scale)
        scales, ranges = zip(*self._ranges(), strict=True)
        grads = [scale.grad.view(-1) for scale in scales]
        limits = upload(torch.tensor([each for scale_ranges in ranges for each in scale_ranges]), self.mask_emb.device)
        turned = Limit.negate_outward(torch.cat([scale.view(-1) for scale in scales]), torch.cat(grads), *limits.T)
        torch._foreach_copy_(grads, turned.split([len(grad) for grad in grads]))

    def encode(
        self,
        x: Tensor,
        lengths: Tensor,
        apply_masks: Callable[[Tensor], Tensor],
        regularisation: Regularisation | None,
        layer: int | None,
    ) -> tuple[Tensor, Tensor]:
        x, num_frames = apply_masks(x), x.shape[1]
        if layer == 0:
            return x, lengths
        # Validation, a frozen encoder and a single utterance are rare, and would each recompile.
        working = self.working if self._is_fast() and torch.is_grad_enabled() and len(x) > 1 else None
        run: LayerRunner = partial(compiled.run_compiled, working) if working else run_layer
        if self.activation_checkpointing and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)

        counts = lengths.clamp(min=1)  # An utterance with no frames gets one of padding, so that no mean is of nothing.
        x = _extend(x, counts, self._padded_length(num_frames, is_compiled=working is not None))
        layers_left = layer or self.config.num_layers
        for stack in cast(list[Stack], self.stacks):
            x = stack(x, self._frame_info(stack, x, counts, regularisation), run, layers_left)
            layers_left -= len(stack.layers)
            if layer and layers_left <= 0:
                return x[:, :num_frames], lengths
        factor = self.config.output_downsampling_factor
        x = self.out_norm(x.unflatten(1, (-1, factor)).flatten(2))
        return x[:, : (num_frames + factor - 1) // factor], (lengths + factor - 1) // factor

    def _padded_length(self, num_frames: int, is_compiled: bool) -> int:
        """A length that every stack folds into an even number of frames."""
        step = math.lcm(*self.config.downsampling_factor) * (compiled.STEP if is_compiled else 2)
        if torch.compiler.is_exporting():  # No branch on the length.
            return (num_frames // step + 1) * step
        return round_up(max(num_frames, 2 * step), step) if is_compiled else round_up_frames(num_frames, step)

    def _frame_info(self, stack: Stack, x: Tensor, counts: Tensor, now: Regularisation | None) -> FrameInfo:
        num_frames, counts = x.shape[1] // stack.factor, (counts + stack.factor - 1) // stack.factor
        valid, weights = valid_frames(counts, num_frames), None
        if now and torch.is_grad_enabled():
            share = stack.factor / (self.config.output_downsampling_factor * len(self.stacks) * len(stack.layers))
            weights = valid * (share * penalties.penalty_weight(now))
        encode = _cached_positions if self._is_fast() else encode_positions
        positions = encode(num_frames, self.config.pos_dim, x.device).to(x.dtype)
        return FrameInfo(valid.to(x.dtype), counts.float()[:, None, None], positions, weights, self._is_fast())

    def _ranges(self) -> Iterator[tuple[Tensor, list[Range]]]:
        """Each limited parameter, with a range for each of its elements."""
        for module in self.modules():
            if isinstance(module, RmsNorm):
                yield from ((module.scale, [(0.05, 1.0)]), (module.eps, [(0.0, 10.0)]))
            elif isinstance(module, SequenceNorm):
                yield from ((module.scale, [(0.05, 2.0)]), (module.offset, [(0.0, 10.0)]))
            elif isinstance(module, Stack):
                count = len(module.layers)
                yield module.residual_scales, [(-1.0, -0.5), *[(0.0, 1.0)] * (count - 1), (min(0.5, 1 / count), 1.0)]
                yield module.input_scale, [(0.5, 2.0)]


# A tensor made in inference mode could not be used in training afterwards.
_cached_positions = lru_cache(maxsize=256)(torch.inference_mode(False)(encode_positions))


def _extend(x: Tensor, counts: Tensor, num_frames: int) -> Tensor:
    """Fill each utterance's padding, up to `num_frames`, with its last frame, since a folded frame may hold some."""
    x = functional.pad(x, (0, 0, 0, num_frames - x.shape[1]))
    last = x.gather(1, (counts - 1)[:, None, None].expand(-1, 1, x.shape[2]))
    return torch.where(valid_frames(counts, num_frames), x, last)
