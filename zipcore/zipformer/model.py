"""The speech encoder: a front end, then Zipformer2's stacks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipcore.devices import upload
from zipcore.errors import UserError
from zipcore.zipformer.config import EncoderConfig
from zipcore.zipformer.draws import Drawer
from zipcore.zipformer.fast.layer import HandWrittenPath
from zipcore.zipformer.frontends import Encoded, FbankFrontend, WaveformFrontend
from zipcore.zipformer.quick_start import quicken
from zipcore.zipformer.regularisers import Regularisation
from zipcore.zipformer.shapes import round_up_frames
from zipcore.zipformer.stack import Downsample, Path, Stack

__all__ = ["Encoded", "SpeechEncoder"]


class SpeechEncoder(nn.Module):
    """Equal to icefall's encoder on unpadded input and, unlike it, unaffected by padding.

    It takes a tuned path where it has one: `compiled_path` in training if that is set, else on a CPU the hand-written
    one. Set `fast_path` to False to run the plain modules, which fire forward hooks. Export does so by itself.
    Set `activation_checkpointing` to keep only each layer's input, and run the layer again in the backward pass.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.fast_path = True
        self.activation_checkpointing = False
        self.compiled_path: Path | None = None
        self.frontend = FbankFrontend(config) if config.frontend == "fbank" else WaveformFrontend(config)
        self.mask_emb = nn.Parameter(torch.rand(config.encoder_dim[0]))
        self.stacks = nn.ModuleList(Stack(config, index) for index in range(len(config.encoder_dim)))
        if config.output_downsampling_factor > 1:
            self.downsample_output = Downsample(config.output_downsampling_factor)
        if config.first_weights == "quick":
            quicken(self)

    def fit_input_statistics(self, fbank_frames: Tensor) -> None:
        """Set the filterbank's normalisation from (N, 80) frames. The waveform front end has none to set."""
        if isinstance(self.frontend, FbankFrontend):
            self.frontend.fit(torch.as_tensor(fbank_frames))

    @property
    def path_name(self) -> str:
        if self.fast_path and self.compiled_path:
            return "compiled"
        return "hand-written" if self.fast_path and self.mask_emb.is_cpu else "plain"

    def forward(
        self,
        inputs: Tensor,
        input_lengths: Tensor,
        *,
        frame_mask: Tensor | None = None,
        channel_mask: Tensor | None = None,
        regularisation: Regularisation | None = None,
        layer: int | None = None,
    ) -> Encoded:
        """Encode a batch, whose padding may hold any finite values.

        inputs: filterbanks (B, frames, 80) or waveforms (B, samples), with `input_lengths` in the same unit.
        frame_mask: bool (B, T) at 50 Hz; these frames are replaced by `mask_emb`.
        channel_mask: bool (B, width of the first stack); these channels are zeroed.
        regularisation: None turns off every drop and gradient rule, whatever `training` says.
        layer: stop after this layer, counted from 1 across stacks, as if its stack ended there. The result is
            at 50 Hz and has that stack's width. Layer 0 is the front end.
        """
        if layer is not None and not 0 <= layer <= self.config.num_layers:
            raise UserError(
                f"This encoder has no layer {layer}.", f"Choose from 0 (the front end) to {self.config.num_layers}."
            )
        x, lengths, penalty = self.frontend(inputs, upload(input_lengths, inputs.device), self._is_fast())
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        drawer = None if regularisation is None else Drawer(regularisation, x.shape[0], x.device, x.dtype)
        if drawer and self.config.dropout_input > 0:
            x = x * drawer.dropout_scale(self.config.dropout_input, *x.shape)
        if frame_mask is not None:
            x = torch.where(frame_mask[:, :, None], self.mask_emb.to(x.dtype), x)
        if channel_mask is not None:
            x = x.masked_fill(channel_mask[:, None], 0.0)
        if layer != 0:
            x, lengths = self.run_stacks(x, lengths, drawer, layer)
        return Encoded(x, lengths, penalty)

    def run_stacks(
        self, x: Tensor, lengths: Tensor, drawer: Drawer | None = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The Zipformer itself: from the front end's frames and lengths to the encoder's."""
        num_frames = x.shape[1]
        x = functional.pad(x, (0, 0, 0, self._padded_length(num_frames) - num_frames))
        layers_left = layer or self.config.num_layers
        path, recompute = self._choose_path(x), self.activation_checkpointing and torch.is_grad_enabled()
        outputs = []
        for stack, num_layers in zip(self.stacks, self.config.num_encoder_layers, strict=True):
            x = stack(x, lengths, drawer, path, layers_left, recompute)
            outputs.append(x)
            layers_left -= num_layers
            if layer and layers_left <= 0:
                return x[:, :num_frames], lengths

        # Each channel comes from the last stack that has it.
        pieces, width = [], 0
        for output in reversed(outputs):
            if output.shape[2] > width:
                pieces.append(output[:, :, width:])
                width = output.shape[2]
        x = torch.cat(pieces, dim=2) if len(pieces) > 1 else x
        factor = self.config.output_downsampling_factor
        if factor > 1:
            x, lengths = self.downsample_output(x, lengths)
        return x[:, : (num_frames + factor - 1) // factor], lengths

    def _padded_length(self, num_frames: int) -> int:
        """A length that every stack can divide exactly."""
        step = math.lcm(self.config.output_downsampling_factor, *self.config.downsampling_factor)
        if torch.compiler.is_exporting():  # No branch on the length, and no stack left with a single frame.
            return (num_frames // step + 2) * step
        return round_up_frames(num_frames, step)

    def _choose_path(self, x: Tensor) -> Path:
        if not self._is_fast():
            return Path()
        if self.compiled_path:
            # Validation, a held encoder and a lone utterance or frame are rare, and each would be compiled apart.
            is_usual = torch.is_grad_enabled() and len(x) > 1 and x.shape[1] > max(self.config.downsampling_factor)
            return self.compiled_path if is_usual else Path()
        return HandWrittenPath() if x.is_cpu else Path()

    def _is_fast(self) -> bool:
        return self.fast_path and not (torch.compiler.is_exporting() or torch.jit.is_tracing())
