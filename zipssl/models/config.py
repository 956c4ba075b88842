"""The sizes and settings that every family of encoder has."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from zipssl.audio.input_spec import Count, InputSpec
from zipssl.config import flag, from_dict
from zipssl.errors import UserError
from zipssl.models.frontends import FRONTENDS
from zipssl.models.frontends.base import FrontendConfig


@dataclass(frozen=True)
class EncoderConfig(FrontendConfig, ABC):
    family: ClassVar[str]
    # Fields that change how an encoder trains, but not what its weights mean. A resume or --init may change them.
    training_only: ClassVar[tuple[str, ...]] = ("feature_grad_mult", "dropout_input")

    dropout_input: float = 0.0
    output_downsampling_factor: int = 1

    def __post_init__(self) -> None:
        self._require_one_of("frontend", *FRONTENDS)
        self._require_one_of("extractor_mode", "default", "layer_norm")
        self._require_one_of("output_downsampling_factor", 1, 2)
        self._require("extractor_dim", is_size(self.extractor_dim), "a positive whole number")
        self._require("feature_grad_mult", 0 <= self.feature_grad_mult < float("inf"), "0 or more")
        self._require("dropout_input", 0 <= self.dropout_input < 1, "a probability below 1")

    @property
    @abstractmethod
    def input_dim(self) -> int:
        """The width of the front end's output."""

    @property
    @abstractmethod
    def output_dim(self) -> int: ...

    @property
    @abstractmethod
    def num_layers(self) -> int: ...

    @abstractmethod
    def layer_dim(self, layer: int) -> int:
        """The width of a layer's output, counted from 1, or of the front end's for 0."""

    @abstractmethod
    def layer_flops_per_frame(self) -> float:
        """The layers' matrix products for one of the front end's frames, forward only, without attention's scores."""

    @property
    def input_spec(self) -> InputSpec:
        return FRONTENDS[self.frontend].spec

    @property
    def output_frame_s(self) -> float:
        return self.output_downsampling_factor / self.input_spec.rate_hz

    def flops_per_frame(self) -> float:
        return self.layer_flops_per_frame() + FRONTENDS[self.frontend].flops_per_frame(self)

    def output_lengths(self, input_lengths: Count) -> Count:
        """Frames that the encoder returns for inputs of these lengths."""
        factor = self.output_downsampling_factor
        return (self.input_spec.frames_of_input(input_lengths) + factor - 1) // factor

    def num_output_frames(self, num_samples: Count) -> Count:
        factor = self.output_downsampling_factor
        return (self.input_spec.frames_of_samples(num_samples) + factor - 1) // factor

    def identity(self) -> dict[str, object]:
        """The fields that the weights depend on."""
        return {name: value for name, value in vars(self).items() if name not in self.training_only}

    def can_start_from(self, name: str, saved: object) -> bool:
        """Whether `Encoder.converted_state` converts weights that were saved with this other value of a field."""
        return False

    def remarks(self) -> list[str]:
        """What the plan says of this encoder, besides its size and front end."""
        return []

    def with_flags(self, given: Mapping[str, object]) -> Self:
        if unknown := sorted(given.keys() - vars(self).keys()):
            raise UserError(f"A {self.family} encoder has no setting {flag(unknown[0])}.", "Drop that flag.")
        return from_dict(type(self), dataclasses.asdict(self) | dict(given))

    def sizes(self) -> dict[str, object]:
        """The fields that `--model` sets on the encoder of a checkpoint."""
        return {name: value for name, value in vars(self).items() if isinstance(value, tuple)}

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UserError(f"The encoder's {name} cannot be {getattr(self, name)!r}.", f"Give {wanted}.")

    def _require_one_of(self, name: str, *choices: object) -> None:
        self._require(name, getattr(self, name) in choices, " or ".join(map(str, choices)))


@dataclass(frozen=True)
class StackedConfig(EncoderConfig):
    """Stacks of layers, each at its own rate and width, under icefall's names. A family gives the defaults."""

    # One entry per stack.
    downsampling_factor: tuple[int, ...] = ()
    num_encoder_layers: tuple[int, ...] = ()
    encoder_dim: tuple[int, ...] = ()
    feedforward_dim: tuple[int, ...] = ()
    num_heads: tuple[int, ...] = ()
    cnn_module_kernel: tuple[int, ...] = ()

    query_head_dim: int = 0
    value_head_dim: int = 0
    pos_head_dim: int = 0
    pos_dim: int = 0

    per_stack: ClassVar[tuple[str, ...]] = (
        *("downsampling_factor", "num_encoder_layers", "encoder_dim"),
        *("feedforward_dim", "num_heads", "cnn_module_kernel"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.per_stack:
            sizes = getattr(self, name)
            self._require(name, isinstance(sizes, tuple) and len(sizes) > 0, "one size per stack")
            self._require(name, all(is_size(size) for size in sizes), "positive whole numbers")
            stacks = len(self.downsampling_factor)
            self._require(name, len(sizes) == stacks, f"one per entry of downsampling_factor, which has {stacks}")
        for name in ("query_head_dim", "value_head_dim", "pos_head_dim", "pos_dim"):
            self._require(name, is_size(getattr(self, name)), "a positive whole number")
        self._require("encoder_dim", min(self.encoder_dim) >= 2, "sizes of at least 2")
        self._require("feedforward_dim", min(self.feedforward_dim) >= 2, "sizes of at least 2")
        self._require("cnn_module_kernel", all(kernel % 2 for kernel in self.cnn_module_kernel), "odd sizes")
        self._require("pos_dim", self.pos_dim % 2 == 0, "an even size")

    @property
    def num_layers(self) -> int:
        return sum(self.num_encoder_layers)

    def sizes(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.per_stack}

    def _for_each_stack(self, given: Mapping[str, object]) -> dict[str, object]:
        """As in icefall, one number stands for every stack."""
        sizes = {name: value for name, value in given.items() if isinstance(value, tuple) and name in self.per_stack}
        num_stacks = len(sizes.get("downsampling_factor", self.downsampling_factor))
        return {**given, **{name: value * num_stacks for name, value in sizes.items() if len(value) == 1}}


def is_size(value: object) -> bool:
    return isinstance(value, int) and value > 0
