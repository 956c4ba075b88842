"""Encoder sizes and presets. Nothing here imports torch, so settings and planners can use it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from zipcore.errors import UserError
from zipcore.rates import FBANK_HOP_SAMPLES, FRAME_HOP_SAMPLES

FBANK_FRAMES_PER_FRAME = FRAME_HOP_SAMPLES // FBANK_HOP_SAMPLES
WAVEFORM_KERNELS_AND_STRIDES = ((10, 5), (3, 2), (3, 2), (3, 2), (3, 2), (2, 2), (2, 2))
WAVEFORM_WINDOW_SAMPLES = 400  # The receptive field of those convolutions.

_PER_STACK = (
    "downsampling_factor",
    "num_encoder_layers",
    "encoder_dim",
    "encoder_unmasked_dim",
    "feedforward_dim",
    "num_heads",
    "cnn_module_kernel",
)
_SHARED = ("query_head_dim", "value_head_dim", "pos_head_dim", "pos_dim", "extractor_dim")
_CHOICES = {
    "frontend": ("fbank", "waveform"),
    "extractor_mode": ("default", "layer_norm"),
    "output_downsampling_factor": (1, 2),
    "first_weights": ("published", "quick"),
}


@dataclass(frozen=True)
class EncoderConfig:
    """The shape of a speech encoder, under icefall's names. The defaults are k2SSL's Base."""

    frontend: Literal["fbank", "waveform"] = "fbank"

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

    # The waveform front end only.
    extractor_dim: int = 512
    extractor_mode: Literal["default", "layer_norm"] = "default"
    conv_bias: bool = False
    do_normalize: bool = False
    feature_grad_mult: float = 1.0

    dropout_input: float = 0.0
    output_downsampling_factor: int = 1
    first_weights: Literal["published", "quick"] = "published"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, " or ".join(map(str, choices)))
        for name in _PER_STACK:
            sizes = getattr(self, name)
            self._require(name, isinstance(sizes, tuple) and len(sizes) > 0, "one size per stack")
            self._require(name, all(_is_size(size) for size in sizes), "positive whole numbers")
            stacks = len(self.downsampling_factor)
            self._require(name, len(sizes) == stacks, f"{stacks} sizes, one per entry of downsampling_factor")
        for name in _SHARED:
            self._require(name, _is_size(getattr(self, name)), "a positive whole number")
        fits = all(kept <= width for kept, width in zip(self.encoder_unmasked_dim, self.encoder_dim, strict=True))
        self._require("encoder_unmasked_dim", fits, f"sizes no larger than encoder_dim {self.encoder_dim}")
        self._require("encoder_dim", min(self.encoder_dim) >= 2, "sizes of at least 2")
        self._require("feedforward_dim", min(self.feedforward_dim) >= 2, "sizes of at least 2")
        self._require("cnn_module_kernel", all(kernel % 2 for kernel in self.cnn_module_kernel), "odd sizes")
        self._require("pos_dim", self.pos_dim % 2 == 0, "an even size")
        self._require("feature_grad_mult", 0 <= self.feature_grad_mult < float("inf"), "0 or more")
        self._require("dropout_input", 0 <= self.dropout_input < 1, "a probability below 1")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UserError(f"The encoder's {name} cannot be {getattr(self, name)!r}.", f"Give {wanted}.")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "EncoderConfig":
        """Undo `dataclasses.asdict`, also after a trip through JSON has turned tuples into lists."""
        unknown = sorted(set(values) - {field.name for field in fields(cls)})
        if unknown:
            raise UserError(
                f"The encoder's configuration has unknown settings: {', '.join(unknown)}.",
                "Use the version of zipssl that wrote it.",
            )
        return cls(**{**values, **{name: tuple(value) for name, value in values.items() if isinstance(value, list)}})

    @property
    def output_dim(self) -> int:
        return max(self.encoder_dim)

    @property
    def num_layers(self) -> int:
        return sum(self.num_encoder_layers)

    def num_frames(self, num_samples: Any) -> Any:
        """Frames at 50 Hz in that many 16 kHz samples: an integer, or an array or tensor of them."""
        if self.frontend == "fbank":
            return (num_samples + FBANK_HOP_SAMPLES // 2) // FBANK_HOP_SAMPLES // FBANK_FRAMES_PER_FRAME
        frames = (num_samples + (FRAME_HOP_SAMPLES - WAVEFORM_WINDOW_SAMPLES)) // FRAME_HOP_SAMPLES
        return frames * (num_samples >= WAVEFORM_WINDOW_SAMPLES)

    def num_output_frames(self, num_samples: Any) -> Any:
        """Frames that the encoder returns for that many samples."""
        factor = self.output_downsampling_factor
        return (self.num_frames(num_samples) + factor - 1) // factor


def _is_size(value: object) -> bool:
    return isinstance(value, int) and value > 0


PRESETS = {
    # No stack runs at 50 Hz: on a CPU the cost follows frames x width more than parameters.
    "tiny": EncoderConfig(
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
    ),
    "small": EncoderConfig(
        num_encoder_layers=(2, 2, 2, 2, 2, 2),
        encoder_dim=(192, 256, 256, 256, 256, 256),
        encoder_unmasked_dim=(192, 192, 192, 192, 192, 192),
        feedforward_dim=(512, 768, 768, 768, 768, 768),
        extractor_dim=256,
    ),
    "base": EncoderConfig(feature_grad_mult=0.1, dropout_input=0.1),
    "large": EncoderConfig(
        num_encoder_layers=(2, 2, 4, 5, 4, 2),
        encoder_dim=(256, 512, 768, 1024, 768, 512),
        encoder_unmasked_dim=(256, 256, 256, 320, 256, 256),
        feedforward_dim=(768, 1536, 2048, 3072, 2048, 1536),
        do_normalize=True,
    ),
}
