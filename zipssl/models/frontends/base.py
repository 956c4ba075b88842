"""The interface of a front end, which turns filterbanks or samples into an encoder's first frames."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from zipssl.audio.input_spec import InputSpec


class EncoderOutput(NamedTuple):
    frames: Tensor  # (B, T, D). Frames past an utterance's length are finite and mean nothing.
    lengths: Tensor  # (B,)
    feature_penalty: Tensor | None  # (B,): the mean square of the waveform convolutions' output.


@dataclass(frozen=True)
class FrontendConfig:
    frontend: str = "fbank"  # a key of `FRONTENDS`

    # For the waveform front end, under fairseq's names.
    extractor_dim: int = 512
    extractor_mode: Literal["default", "layer_norm"] = "default"
    conv_bias: bool = False
    do_normalize: bool = False
    feature_grad_mult: float = 1.0


class Frontend(nn.Module, ABC):
    spec: ClassVar[InputSpec]

    def __init__(self, config: FrontendConfig, output_dim: int) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, inputs: Tensor, lengths: Tensor, fast: bool) -> EncoderOutput:
        """`fast` allows the fast path's operations, which skip forward hooks and cannot be exported."""

    def fit(self, fbank_frames: Tensor) -> None:
        """Set the input normalisation from (N, 80) frames of the corpus, if there is one to set."""

    @staticmethod
    def flops_per_frame(config: FrontendConfig) -> float:
        """Forward only, and 0 where it is negligible."""
        return 0.0
