"""The default front end: a projection of the filterbank."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.audio.input_spec import InputSpec
from zipssl.audio.rates import NUM_MEL_BINS
from zipssl.models.frontends.base import EncoderOutput, Frontend, FrontendConfig
from zipssl.models.shapes import padded_linear, valid_frames


class FbankFrontend(Frontend):
    """Projects each pair of filterbank frames. It has no context, so a masked frame's audio stays hidden."""

    spec = InputSpec(takes_fbank=True, hop_samples=320, window_samples=560)
    mean: Tensor
    scale: Tensor

    def __init__(self, config: FrontendConfig, output_dim: int) -> None:
        super().__init__(config, output_dim)
        # Typical of read speech, until `fit` is called.
        self.register_buffer("mean", torch.full((NUM_MEL_BINS,), -7.0))
        self.register_buffer("scale", torch.tensor(0.25))
        self.projection = nn.Linear(self.spec.frame_width, output_dim)

    @torch.no_grad()
    def fit(self, fbank_frames: Tensor) -> None:
        """One scale serves all bins: a scale per bin would blow up the empty bands of telephone speech."""
        if len(fbank_frames) == 0:
            raise ValueError("Input statistics need at least one filterbank frame.")
        variances, means = torch.var_mean(fbank_frames.double(), dim=0, correction=0)
        self.mean.copy_(means)
        self.scale.copy_(variances.mean().clamp(min=1.0).rsqrt())

    def forward(self, fbank: Tensor, lengths: Tensor, fast: bool) -> EncoderOutput:
        lengths, num_frames = self.spec.frames_of_input(lengths), self.spec.frames_of_input(fbank.shape[1])
        # A spare frame keeps every size above zero, which exported graphs need.
        spare = self.spec.input_length(num_frames + 1) - fbank.shape[1]
        normalised = functional.pad((fbank - self.mean) * self.scale, (0, 0, 0, spare))
        pairs = normalised.reshape(fbank.shape[0], num_frames + 1, self.projection.in_features)
        pairs = pairs.masked_fill(~valid_frames(lengths, num_frames + 1), 0.0)
        frames = padded_linear(self.projection, pairs) if fast else self.projection(pairs)
        return EncoderOutput(frames[:, :-1], lengths, None)
