"""icefall's front end, Conv2dSubsampling: strided convolutions and a ConvNeXt block over the filterbank.

Feature maps are (B, channels, time, frequency). Frame t is centred on filterbank frame 2t + 4.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.audio.input_spec import InputSpec
from zipssl.audio.rates import NUM_MEL_BINS
from zipssl.models.blocks import NORM_FLOOR, SWOOSH_L, SWOOSH_R
from zipssl.models.frontends.base import EncoderOutput, Frontend, FrontendConfig
from zipssl.models.regularisers import (
    Balancer,
    Limit,
    Regularisation,
    Rule,
    ScheduledFloat,
    Whiten,
    attach,
    fire,
    ramp,
)
from zipssl.models.shapes import valid_frames

CHANNELS, HIDDEN_CHANNELS, BANDS = 128, 384, 19
_FIRST_GRADIENT_SCALE = 0.2
_CONVNEXT_SKIP, _OUTPUT_DROPOUT = ramp(0.2, 0.015, 20000), ramp(0.3, 0.1, 20000)
_RULES: dict[str, list[Rule]] = {
    "conv0": [Balancer(max_abs=1.0)],
    "conv1": [Balancer(max_abs=4.0)],
    "conv2": [Balancer(max_abs=4.0)],
    "hidden": [Balancer(0.3, 1.0, 0.75, 5.0)],
    "convnext": [Balancer(0.4, 0.6, 1.0, 6.0), Whiten(5.0)],
    "out": [Whiten(ramp(4, 8, 20000), strength=0.02)],
    "log_scale": [Limit(-1.5, 1.5)],
}


class _Draws:
    """One micro-batch's regularisers. Without `now` they change nothing."""

    def __init__(self, now: Regularisation | None) -> None:
        self.now = now

    def rules(self, point: str, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`x` is a feature map, frames or a scalar. `lengths` count its valid steps in time."""
        if self.now is None:
            return x
        if x.ndim < 4:
            return self._attach(self.now, point, x, None if lengths is None else valid_frames(lengths, x.shape[1]))
        # The rules take channels last, and every band of every frame as a sample.
        rows = x.permute(0, 2, 3, 1).flatten(1, 2)
        valid = None if lengths is None else valid_frames(lengths * x.shape[3], rows.shape[1])
        return self._attach(self.now, point, rows, valid).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)

    def drop(self, site: str, x: Tensor, rate: ScheduledFloat, shape: tuple[int, ...], rescale: bool) -> Tensor:
        if self.now is None:
            return x
        generator = torch.Generator(x.device).manual_seed(self.now.stream(f"frontend/{site}").getrandbits(63))
        share = self.now.value(rate)
        keep = torch.rand(shape, generator=generator, device=x.device).ge_(share)
        return x * (keep / (1 - share) if rescale else keep).to(x.dtype)

    @staticmethod
    def _attach(now: Regularisation, point: str, x: Tensor, valid: Tensor | None) -> Tensor:
        return attach(x, fire(_RULES[point], now, now.stream(f"frontend/{point}"), valid))


class Conv2dFrontend(Frontend):
    spec = InputSpec(takes_fbank=True, hop_samples=320, window_samples=3600, extra_fbank_frames=7)
    lookahead_frames = 3  # of the ConvNeXt block, which looks as far back
    cache_shape = (CHANNELS, lookahead_frames, BANDS)

    def __init__(self, config: FrontendConfig, output_dim: int) -> None:
        super().__init__(config, output_dim)
        self.convs = nn.ModuleList(
            [nn.Conv2d(1, 8, 3, padding=(0, 1)), nn.Conv2d(8, 32, 3, 2), nn.Conv2d(32, CHANNELS, 3, (1, 2))]
        )
        self.depthwise_conv = nn.Conv2d(CHANNELS, CHANNELS, 7, padding=(0, 3), groups=CHANNELS)
        self.pointwise_conv1 = nn.Conv2d(CHANNELS, HIDDEN_CHANNELS, 1)
        self.pointwise_conv2 = nn.Conv2d(HIDDEN_CHANNELS, CHANNELS, 1)
        for tensor in self.pointwise_conv2.parameters():
            tensor.data.mul_(0.01)
        self.out = nn.Linear(CHANNELS * BANDS, output_dim)
        self.out_norm = nn.ParameterDict({"log_scale": torch.tensor(1.0), "bias": torch.zeros(output_dim)})

    def embed(
        self, inputs: Tensor, lengths: Tensor, fast: bool, frame_mask: Tensor | None, now: Regularisation | None
    ) -> EncoderOutput:
        return self(inputs if frame_mask is None else self._hide(inputs, lengths, frame_mask), lengths, fast, now)

    def forward(self, fbank: Tensor, lengths: Tensor, fast: bool, now: Regularisation | None = None) -> EncoderOutput:
        draws, reach = _Draws(now), self.lookahead_frames
        num_frames = torch.sym_max(fbank.shape[1] - self.spec.extra_fbank_frames, 0) // self.spec.fbank_per_frame
        # Spare frames let the convolutions take an input of any length, without a branch, which export needs.
        fbank = functional.pad(fbank, (0, 0, 0, self.spec.input_length(2)))
        maps, lengths = self._subsample(fbank, lengths, draws), self.spec.frames_of_input(lengths)
        frames = self._finish(functional.pad(maps, (0, 0, reach, reach)), lengths, draws)
        return EncoderOutput(frames[:, :num_frames], lengths, None)

    def step(self, fbank: Tensor, lengths: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        draws, reach = _Draws(None), self.lookahead_frames
        maps = torch.cat([cache, self._subsample(fbank, lengths, draws)], dim=2)
        # The last frames are look-ahead, which the next step computes again.
        return self._finish(maps, None, draws), maps[:, :, -2 * reach : -reach]

    @staticmethod
    def flops_per_frame(config: FrontendConfig) -> float:
        strided = 9 * (2 * NUM_MEL_BINS * 8 + 39 * 8 * 32 + BANDS * 32 * CHANNELS)
        return 2.0 * (strided + BANDS * CHANNELS * (49 + 2 * HIDDEN_CHANNELS + 192))  # at the usual output width

    def _hide(self, fbank: Tensor, lengths: Tensor, frame_mask: Tensor) -> Tensor:
        """Flatten the audio of masked frames to the mean of the rest, or their neighbours would read it."""
        owners = (torch.arange(fbank.shape[1], device=fbank.device) - self.spec.leading_fbank_frames) // 2
        owners = torch.minimum(owners, self.spec.frames_of_input(lengths)[:, None] - 1).clamp(min=0)
        is_hidden = functional.pad(frame_mask, (0, 1)).gather(1, owners)[:, :, None]
        is_heard = valid_frames(lengths, fbank.shape[1]) & ~is_hidden
        totals = fbank.masked_fill(~is_heard, 0.0).mean(dim=2, keepdim=True).sum(dim=1, keepdim=True)
        return torch.where(is_hidden, totals / is_heard.sum(dim=1, keepdim=True).clamp(min=1), fbank)

    def _subsample(self, fbank: Tensor, lengths: Tensor, draws: _Draws) -> Tensor:
        """The strided convolutions' feature map, zero in padding."""
        x = fbank.masked_fill(~valid_frames(lengths, fbank.shape[1]), 0.0)[:, None]
        for index, (conv, stride) in enumerate(zip(self.convs, (1, 2, 1), strict=True)):
            x = conv(x)
            if not torch.compiler.is_exporting():  # several times faster, on either device
                x = x.contiguous(memory_format=torch.channels_last)
            if index == 0 and draws.now:
                x = attach(x, lambda _, grad: grad * _FIRST_GRADIENT_SCALE)
            lengths = (lengths - 3) // stride + 1
            x = SWOOSH_R(draws.rules(f"conv{index}", x, lengths))
        return torch.where(valid_frames(lengths, x.shape[2])[:, None], x, 0.0)

    def _finish(self, maps: Tensor, lengths: Tensor | None, draws: _Draws) -> Tensor:
        """Frames, from a feature map with `lookahead_frames` more at either end."""
        reach, batch_size = self.lookahead_frames, maps.shape[0]
        hidden = draws.rules("hidden", self.pointwise_conv1(self.depthwise_conv(maps)), lengths)
        branch = self.pointwise_conv2(SWOOSH_L(hidden))
        branch = draws.drop("skip", branch, _CONVNEXT_SKIP, (batch_size, 1, 1, 1), rescale=False)
        maps = draws.rules("convnext", maps[:, :, reach:-reach] + branch, lengths)
        x = draws.rules("out", self.out(maps.transpose(1, 2).flatten(2)), lengths)
        power = (x - self.out_norm["bias"]).square().mean(dim=-1, keepdim=True).clamp(min=NORM_FLOOR)
        x = (x * (draws.rules("log_scale", self.out_norm["log_scale"]).exp() * power.rsqrt())).to(x.dtype)
        return draws.drop("dropout", x, _OUTPUT_DROPOUT, (batch_size, 1, x.shape[2]), rescale=True)
