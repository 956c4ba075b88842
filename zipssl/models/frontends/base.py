"""The interface of a front end, which turns filterbanks or samples into an encoder's first frames."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from zipssl.audio.input_spec import InputSpec
from zipssl.models.regularisers import Regularisation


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
    # For streaming: how many frames past a chunk a step reads, and the shape of what one stream keeps between steps.
    lookahead_frames: ClassVar[int] = 0
    cache_shape: ClassVar[tuple[int, ...]] = (0,)

    def __init__(self, config: FrontendConfig, output_dim: int) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, inputs: Tensor, lengths: Tensor, fast: bool) -> EncoderOutput:
        """`fast` allows the fast path's operations, which skip forward hooks and cannot be exported."""

    def embed(
        self, inputs: Tensor, lengths: Tensor, fast: bool, frame_mask: Tensor | None, now: Regularisation | None
    ) -> EncoderOutput:
        """What the encoder calls. Override it to regularise, or to hide masked audio from neighbouring frames."""
        return self(inputs, lengths, fast)

    def step(self, inputs: Tensor, lengths: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """A chunk's frames (B, C, D) and the next cache, from the inputs for C + `lookahead_frames` frames.

        lengths: (B,) or (1,). They fall short of the inputs only at a stream's end. The first cache is zeros.
        """
        return self(inputs, lengths, False).frames, cache

    def fit(self, fbank_frames: Tensor) -> None:
        """Set the input normalisation from (N, 80) frames of the corpus, if there is one to set."""

    @staticmethod
    def flops_per_frame(config: FrontendConfig) -> float:
        """Forward only, and 0 where it is negligible."""
        return 0.0
