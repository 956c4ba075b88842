"""The Zapformer's sizes and presets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from zipssl.errors import UserError
from zipssl.models.config import StackedConfig, is_size


@dataclass(frozen=True)
class ZapformerConfig(StackedConfig):
    """The defaults are the published model's. A stack's `downsampling_factor` is the number of frames that it folds."""

    family = "zapformer"
    training_only = (*StackedConfig.training_only, "first_weights")

    downsampling_factor: tuple[int, ...] = (1, 2, 4, 2)
    num_encoder_layers: tuple[int, ...] = (6, 8, 14, 8)
    encoder_dim: tuple[int, ...] = (320, 512, 768, 512)
    feedforward_dim: tuple[int, ...] = (1280, 2048, 2304, 2048)
    num_heads: tuple[int, ...] = (4, 4, 4, 4)
    cnn_module_kernel: tuple[int, ...] = (31, 31, 15, 31)

    query_head_dim: int = 64
    value_head_dim: int = 96
    pos_head_dim: int = 4
    pos_dim: int = 128  # the real and the imaginary part of each frequency
    residual_dim: int = 384
    first_weights: Literal["published", "quick"] = "published"
    design_version: int = 1  # The published design is still changing. Weights of another must not be run as this one.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_one_of("design_version", 1)
        self._require_one_of("first_weights", "published", "quick")
        self._require_one_of("dropout_input", 0)
        self._require("pos_dim", self.pos_dim >= 4, "at least 4")
        least = max(-(-dim // factor) for dim, factor in zip(self.encoder_dim, self.downsampling_factor, strict=True))
        fits = is_size(self.residual_dim) and self.residual_dim >= least
        self._require("residual_dim", fits, f"at least {least}, so that no stack is wider than its folded frames")

    @property
    def input_dim(self) -> int:
        return self.residual_dim

    @property
    def output_dim(self) -> int:
        return self.residual_dim * self.output_downsampling_factor

    def layer_dim(self, layer: int) -> int:
        return self.residual_dim

    def layer_flops_per_frame(self) -> float:
        head_dim = 2 * self.query_head_dim + self.pos_head_dim + 4 * self.value_head_dim
        sizes = self.num_encoder_layers, self.encoder_dim, self.feedforward_dim, self.num_heads
        return sum(
            2 * dim * (layers * (4 * feedforward + 3 * dim + heads * head_dim) / factor + 2 * self.residual_dim)
            for layers, dim, feedforward, heads, factor in zip(*sizes, self.downsampling_factor, strict=True)
        )

    def sizes(self) -> dict[str, object]:
        return super().sizes() | {"residual_dim": self.residual_dim}

    def with_flags(self, given: Mapping[str, object]) -> Self:
        if given.get("causal"):
            raise UserError(
                "A zapformer encoder cannot stream, so it does not take --causal 1.",
                "Drop --causal, or start from an encoder that was pretrained with --encoder zipformer.",
            )
        return super().with_flags(self._for_each_stack({name: given[name] for name in given if name != "causal"}))


_TINY = ZapformerConfig(
    downsampling_factor=(2, 4, 2),
    num_encoder_layers=(1, 3, 1),
    encoder_dim=(128, 128, 128),
    feedforward_dim=(384, 512, 384),
    num_heads=(2, 4, 2),
    cnn_module_kernel=(15, 15, 15),
    query_head_dim=16,
    value_head_dim=16,
    pos_dim=32,
    residual_dim=128,
    extractor_dim=64,
    first_weights="quick",
)
# Each has about as many parameters as the Zipformer of its name.
PRESETS = {
    "tiny": _TINY,
    "mini": replace(_TINY, encoder_dim=(192,) * 3, feedforward_dim=(576, 768, 576), residual_dim=192),
    "small": ZapformerConfig(
        num_encoder_layers=(2, 3, 4, 3),
        encoder_dim=(160, 256, 384, 256),
        feedforward_dim=(640, 1024, 1152, 1024),
        query_head_dim=32,
        value_head_dim=48,
        residual_dim=192,
        extractor_dim=256,
    ),
    "base": ZapformerConfig(
        num_encoder_layers=(2, 2, 6, 2), encoder_dim=(256, 512, 768, 512), value_head_dim=64, feature_grad_mult=0.1
    ),
    "large": ZapformerConfig(do_normalize=True),
}
