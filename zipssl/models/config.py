"""The sizes and settings that every family of encoder has."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from zipssl.audio.input_spec import Count, InputSpec
from zipssl.config import from_dict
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
            raise UserError(f"A {self.family} encoder has no setting {unknown[0]}.", "Drop that flag.")
        return from_dict(type(self), dataclasses.asdict(self) | dict(given))

    def sizes(self) -> dict[str, object]:
        """The fields that `--model` sets on the encoder of a checkpoint."""
        return {name: value for name, value in vars(self).items() if isinstance(value, tuple)}

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UserError(f"The encoder's {name} cannot be {getattr(self, name)!r}.", f"Give {wanted}.")

    def _require_one_of(self, name: str, *choices: object) -> None:
        self._require(name, getattr(self, name) in choices, " or ".join(map(str, choices)))


def is_size(value: object) -> bool:
    return isinstance(value, int) and value > 0
