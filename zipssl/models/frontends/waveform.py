"""k2SSL's front end: convolutions over the waveform."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.audio.input_spec import InputSpec
from zipssl.models.frontends.base import EncoderOutput, Frontend, FrontendConfig
from zipssl.models.frontends.strided_conv import convolve_as_products
from zipssl.models.regularisers import attach
from zipssl.models.shapes import valid_frames

WAVEFORM_KERNELS_AND_STRIDES = ((10, 5), (3, 2), (3, 2), (3, 2), (3, 2), (2, 2), (2, 2))
_EPSILON = 1e-5


class WaveformFrontend(Frontend):
    """Every statistic is taken over an utterance's own samples, so padding changes no output."""

    spec = InputSpec(takes_fbank=False, hop_samples=320, window_samples=400)

    def __init__(self, config: FrontendConfig, output_dim: int) -> None:
        super().__init__(config, output_dim)
        self.config = config
        dim = config.extractor_dim
        self.convs = nn.ModuleList()
        for index, (kernel, stride) in enumerate(WAVEFORM_KERNELS_AND_STRIDES):
            conv = nn.Conv1d(dim if index else 1, dim, kernel, stride, bias=config.conv_bias)
            if not conv.weight.is_meta:  # on the meta device this imports torch._dynamo, which takes seconds
                nn.init.kaiming_normal_(conv.weight)
            self.convs.append(conv)
        if config.extractor_mode == "layer_norm":
            self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in self.convs)
        else:
            self.norms = nn.ModuleList([TimeNorm(dim)])
        self.layer_norm = nn.LayerNorm(dim)
        self.projection = nn.Identity() if dim == output_dim else nn.Linear(dim, output_dim)

    def forward(self, samples: Tensor, lengths: Tensor, fast: bool) -> EncoderOutput:
        config, hop, window = self.config, self.spec.hop_samples, self.spec.window_samples
        num_frames = (samples.shape[1] + hop - window) // hop
        valid = valid_frames(lengths, samples.shape[1])
        samples = samples[:, :, None].masked_fill(~valid, 0.0)
        if config.do_normalize:
            samples = standardise_over_time(samples, valid)
        if not torch.compiler.is_exporting() and num_frames < 1:
            samples, num_frames = functional.pad(samples, (0, 0, 0, window - samples.shape[1])), 0

        with torch.set_grad_enabled(torch.is_grad_enabled() and config.feature_grad_mult > 0):
            features = self.convolve(samples, lengths, fast)[:, :num_frames].to(samples.dtype)
        if config.feature_grad_mult != 1:
            features = attach(features, lambda _, grad: grad * config.feature_grad_mult)

        lengths = self.spec.frames_of_input(lengths)
        power = features.square().mean(dim=2, keepdim=True) * valid_frames(lengths, num_frames)
        penalty = power.sum(dim=(1, 2)) / lengths.clamp(min=1)
        return EncoderOutput(self.projection(self.layer_norm(features)), lengths, penalty)

    @staticmethod
    def flops_per_frame(config: FrontendConfig) -> float:
        outputs, flops = float(WaveformFrontend.spec.hop_samples), 0.0
        for index, (kernel, stride) in enumerate(WAVEFORM_KERNELS_AND_STRIDES):
            outputs /= stride
            flops += 2 * outputs * kernel * config.extractor_dim * (config.extractor_dim if index else 1)
        return flops

    def convolve(self, x: Tensor, lengths: Tensor, fast: bool) -> Tensor:
        """(B, samples, 1) -> (B, T, channels)"""
        for index, conv in enumerate(self.convs):
            assert isinstance(conv, nn.Conv1d)
            if index == 0 and self.config.extractor_mode == "default":
                x = self._convolve_and_standardise(conv, x, lengths, fast)
            else:
                x = _fast_conv(conv, x) if fast else conv(x.mT).mT
                if self.config.extractor_mode == "layer_norm":
                    x = self.norms[index](x)
            x = functional.gelu(x)
        return x

    def _convolve_and_standardise(self, conv: nn.Conv1d, samples: Tensor, lengths: Tensor, fast: bool) -> Tensor:
        (kernel, stride), norm = WAVEFORM_KERNELS_AND_STRIDES[0], self.norms[0]
        assert isinstance(norm, TimeNorm)
        valid = valid_frames((lengths + stride - kernel) // stride, (samples.shape[1] + stride - kernel) // stride)
        if fast:
            return norm.fused_with_conv(samples[:, :, 0].unfold(1, kernel, stride), conv.weight[:, 0], valid)
        return norm(conv(samples.mT).mT, valid)


class TimeNorm(nn.Module):
    """A GroupNorm with one group per channel, that ignores padding."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.bias = nn.Parameter(torch.zeros(dim))

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        return (standardise_over_time(x.to(self.weight.dtype), valid) * self.weight + self.bias).to(x.dtype)

    def fused_with_conv(self, windows: Tensor, filters: Tensor, valid: Tensor) -> Tensor:
        """`forward(windows @ filters.T)`, for (B, T, K) windows and (C, K) filters, as a single product.

        A channel's variance follows from the K x K covariance of the windows, so the norm can be folded into the
        filters, and the model's largest tensor is written once.
        """
        # A filter may pass a millionth of the power of speech, which fp32 would lose in the sum.
        centred, count = centre_over_time(windows.double(), valid)
        exact = filters.double().T
        variances = ((centred.mT @ centred / count) @ exact * exact).sum(dim=1, keepdim=True)
        scaled = (exact * (variances + _EPSILON).rsqrt()).to(filters.dtype) * self.weight
        with_bias = torch.cat([scaled, self.bias.expand(len(scaled), 1, -1)], dim=1)
        return functional.pad(centred.to(filters.dtype), (0, 1), value=1.0) @ with_bias


def _fast_conv(conv: nn.Conv1d, x: Tensor) -> Tensor:
    if x.is_cpu and x.itemsize >= 4 and not torch.is_autocast_enabled("cpu"):
        return convolve_as_products(conv, x)
    # As a channels-last image one pixel high, (B, T, C) needs no transposing, which Conv1d would do twice.
    image = x[:, None].permute(0, 3, 1, 2)
    output = functional.conv2d(image, conv.weight[:, :, None], conv.bias, stride=(1, conv.stride[0]))
    return output.permute(0, 2, 3, 1).squeeze(1)


def centre_over_time(x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return (B, T, C) less each channel's mean and zero in padding, and the (B, 1, 1) count of valid steps."""
    count = valid.sum(dim=1, keepdim=True).clamp(min=1)
    return (x - (x * valid).sum(dim=1, keepdim=True) / count) * valid, count


def standardise_over_time(x: Tensor, valid: Tensor) -> Tensor:
    centred, count = centre_over_time(x, valid)
    return centred * (centred.square().sum(dim=1, keepdim=True) / count + _EPSILON).rsqrt()
