"""The Zipformer's sizes and presets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from zipssl.config import flag
from zipssl.errors import UserError
from zipssl.models.chunking import UNLIMITED, Chunking
from zipssl.models.config import StackedConfig, is_size

_CHUNK_LISTS = ("chunk_size", "left_context_frames")


@dataclass(frozen=True)
class ZipformerConfig(StackedConfig):
    """Under icefall's names. The defaults are k2SSL's Base."""

    family = "zipformer"
    per_stack = (*StackedConfig.per_stack, "encoder_unmasked_dim")
    training_only = (*StackedConfig.training_only, "encoder_unmasked_dim", "first_weights", *_CHUNK_LISTS)

    # One entry per stack.
    downsampling_factor: tuple[int, ...] = (1, 2, 4, 8, 4, 2)
    num_encoder_layers: tuple[int, ...] = (2, 2, 3, 4, 3, 2)
    encoder_dim: tuple[int, ...] = (192, 256, 448, 768, 448, 192)
    encoder_unmasked_dim: tuple[int, ...] = (192, 192, 256, 256, 256, 192)
    feedforward_dim: tuple[int, ...] = (512, 768, 1024, 1536, 1024, 768)
    num_heads: tuple[int, ...] = (4, 4, 4, 8, 4, 4)
    cnn_module_kernel: tuple[int, ...] = (31, 31, 15, 15, 15, 31)

    query_head_dim: int = 32
    value_head_dim: int = 12
    pos_head_dim: int = 4
    pos_dim: int = 48

    first_weights: Literal["published", "quick"] = "published"

    causal: bool = False
    # Each micro-batch of a causal encoder draws one value from each list. They count the front end's frames.
    chunk_size: tuple[int, ...] = (16, 32, 64, UNLIMITED)
    left_context_frames: tuple[int, ...] = (64, 128, 256, UNLIMITED)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_one_of("first_weights", "published", "quick")
        fits = all(kept <= width for kept, width in zip(self.encoder_unmasked_dim, self.encoder_dim, strict=True))
        self._require("encoder_unmasked_dim", fits, f"sizes no larger than encoder_dim {self.encoder_dim}")
        if self.causal:
            self._check_causal()

    def _check_causal(self) -> None:
        step, sizes, left_contexts = self.chunk_step, self.chunk_size, self.left_context_frames
        fit = len(sizes) > 0 and all(size == UNLIMITED or (is_size(size) and size % step == 0) for size in sizes)
        self._require("chunk_size", fit, f"multiples of {step}, which every stack can divide, or -1 for no chunks")
        fit = len(left_contexts) > 0 and min(left_contexts) >= UNLIMITED
        self._require("left_context_frames", fit, "numbers of frames, or -1 for no limit")
        if self.frontend == "waveform" and (self.extractor_mode == "default" or self.do_normalize):
            raise UserError(
                "This waveform front end normalises over the whole utterance, so the encoder cannot be causal.",
                "Use --frontend fbank, or --extractor-mode layer_norm with --do-normalize 0.",
            )

    @property
    def chunk_step(self) -> int:
        """Chunks are multiples of this, so that no downsampled frame straddles two. The output may be halved."""
        return math.lcm(2, *self.downsampling_factor)

    def can_start_from(self, name: str, saved: object) -> bool:
        return name == "causal" and not saved

    def remarks(self) -> list[str]:
        if not self.causal:
            return []
        validation = Chunking.first(self.chunk_size, self.left_context_frames).describe(self.input_spec.rate_hz)
        lists = " ".join(f"{flag(name)} {','.join(map(str, getattr(self, name)))}" for name in _CHUNK_LISTS)
        return [f"causal ({lists}), validated on {validation}"]

    @property
    def input_dim(self) -> int:
        return self.encoder_dim[0]

    @property
    def output_dim(self) -> int:
        return max(self.encoder_dim)

    def layer_dim(self, layer: int) -> int:
        stacks = zip(self.encoder_dim, self.num_encoder_layers, strict=True)
        return [self.input_dim, *(dim for dim, count in stacks for _ in range(count))][layer]

    def layer_flops_per_frame(self) -> float:
        head_dim = 2 * self.query_head_dim + self.pos_head_dim + 4 * self.value_head_dim
        sizes = self.num_encoder_layers, self.encoder_dim, self.feedforward_dim, self.num_heads
        return sum(
            2 * layers * dim * (6 * feedforward + 9 * dim + heads * head_dim) / factor
            for layers, dim, feedforward, heads, factor in zip(*sizes, self.downsampling_factor, strict=True)
        )

    def with_flags(self, given: Mapping[str, object]) -> Self:
        lists = [name for name in _CHUNK_LISTS if name in given and given[name] != getattr(self, name)]
        if lists and not given.get("causal", self.causal):
            raise UserError(f"{flag(lists[0])} acts only on a causal encoder.", "Add --causal 1, or drop it.")
        flags = self._for_each_stack(given)
        if isinstance(dims := flags.get("encoder_dim"), tuple) and "encoder_unmasked_dim" not in flags:
            unmasked = self.encoder_unmasked_dim
            flags["encoder_unmasked_dim"] = tuple(map(min, unmasked, dims)) if len(unmasked) == len(dims) else dims
        return super().with_flags(flags)


# No stack runs at 50 Hz: on a CPU the cost follows frames x width more than parameters.
_TINY = ZipformerConfig(
    downsampling_factor=(2, 4, 2),
    num_encoder_layers=(1, 2, 1),
    encoder_dim=(128, 128, 128),
    encoder_unmasked_dim=(96, 96, 96),
    feedforward_dim=(256, 384, 256),
    num_heads=(2, 4, 2),
    cnn_module_kernel=(15, 15, 15),
    first_weights="quick",
    query_head_dim=16,
    value_head_dim=16,
    pos_dim=24,
    extractor_dim=64,
)
PRESETS = {
    "tiny": _TINY,
    "mini": replace(_TINY, encoder_dim=(192,) * 3, encoder_unmasked_dim=(144,) * 3, feedforward_dim=(384, 576, 384)),
    "small": ZipformerConfig(
        num_encoder_layers=(2, 2, 2, 2, 2, 2),
        encoder_dim=(192, 256, 256, 256, 256, 256),
        encoder_unmasked_dim=(192, 192, 192, 192, 192, 192),
        feedforward_dim=(512, 768, 768, 768, 768, 768),
        extractor_dim=256,
    ),
    "base": ZipformerConfig(feature_grad_mult=0.1, dropout_input=0.1),
    "large": ZipformerConfig(
        num_encoder_layers=(2, 2, 4, 5, 4, 2),
        encoder_dim=(256, 512, 768, 1024, 768, 512),
        encoder_unmasked_dim=(256, 256, 256, 320, 256, 256),
        feedforward_dim=(768, 1536, 2048, 3072, 2048, 1536),
        do_normalize=True,
    ),
}
