"""A recogniser: the speech encoder and any of the three heads."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.asr.config import HeadSettings
from zipssl.asr.heads.attention import AttentionHead
from zipssl.asr.heads.ctc import CtcHead
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.asr.heads.transducer import TransducerHead
from zipssl.devices import upload
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import EncoderModel
from zipssl.models.output_layer import count_spare
from zipssl.models.registry import build_encoder
from zipssl.models.regularisers import Regularisation

# A CPU builds a half-precision kernel for each new shape, which costs narrower heads more than it saves.
_NARROWEST_CPU_AUTOCAST = 256


class AsrModel(EncoderModel):
    """It has an attribute for each of `heads.names`, and no other head."""

    def __init__(self, encoder_config: EncoderConfig, heads: HeadSettings, vocab_size: int) -> None:
        super().__init__(build_encoder(encoder_config))
        self.heads, dim = heads, encoder_config.output_dim
        if heads.use_ctc:
            self.ctc = CtcHead(dim, vocab_size)
        if heads.use_transducer:
            self.transducer = TransducerHead(dim, vocab_size, heads)
        if heads.use_attention_decoder:
            self.attention = AttentionHead(dim, vocab_size, heads)

    def losses(
        self,
        frames: Tensor,
        frame_lengths: Tensor,
        tokens: Tensor,
        token_lengths: Tensor,
        *,
        warmup: float,
        regularisation: Regularisation | None,
    ) -> dict[str, Tensor]:
        """Sums over the batch, in fp32: each term of `heads.loss_weights()`, and their weighted total as "loss".

        frames: the encoder's output (B, T, D). tokens: (B, U), padded with 0.
        Pass the lengths on the host, or reading them waits for the device.
        warmup: how far the transducer's warm-up has come, from 0 to 1.
        regularisation: None turns off every drop and gradient rule.
        """
        if spare := count_spare(frames.shape[1], frames):
            frames = functional.pad(frames, (0, 0, 0, spare))
        tokens = upload(tokens, frames.device)
        if spare := count_spare(tokens.shape[1] + 1, frames):  # The decoders put a start mark before them.
            tokens = functional.pad(tokens, (0, spare))
        targets = Targets(tokens, token_lengths.cpu(), frame_lengths.cpu())
        is_fp32, terms = frames.is_cpu and frames.shape[2] < _NARROWEST_CPU_AUTOCAST, {}
        with torch.autocast("cpu", enabled=False) if is_fp32 else nullcontext():
            frames = frames.float() if is_fp32 else frames
            if self.heads.use_transducer:
                terms["simple_loss"], terms["pruned_loss"] = self.transducer.losses(frames, targets, regularisation)
            if self.heads.use_ctc:
                terms["ctc_loss"] = self.ctc.loss(frames, targets, regularisation)
            if self.heads.use_attention_decoder:
                terms["attention_loss"] = self.attention.loss(frames, targets.on_device, regularisation)
        sums = {name: term.sum() for name, term in terms.items()}
        weighted = [weight * sums[name] for name, weight in self.heads.loss_weights(min(warmup, 1.0)).items()]
        return {"loss": torch.stack(weighted).sum(), **sums}
